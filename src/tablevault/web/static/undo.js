// Give verdicts in a way that can be taken back, the last first, from any page of their table.

import { nameOf } from "./cells.js";
import { say } from "./dom.js";
import { current, send, takeBack } from "./outbox.js";
import { keep, recall } from "./storage.js";

const STORAGE = `steps ${document.body.dataset.table}`;
const MOST_KEPT = 100;

/** A verdict's step is { cell, id, shows }, where `shows` is how the cell looked before. Any other is { cell, what, revert }. */
const steps = recall(STORAGE);
const store = () => keep(STORAGE, steps.filter((each) => each.id).slice(-MOST_KEPT));

export function give(action, cell, fields) {
  const { text, isWhole, state } = current(cell);
  const verdict = send(action, cell, fields);
  steps.push({ cell: verdict.cell, id: verdict.id, shows: { text, isWhole, state } });
  store();
}

/** A step that saves nothing, such as a skip. It can be undone until the page is left. */
export function noteStep(cell, what, revert) {
  steps.push({ cell, what, revert });
}

/** Gives the cell of the step that was undone, if there was one. */
export function undo() {
  const step = steps.pop();
  store();
  if (step?.id) takeBack(step.id, step.shows);
  step?.revert?.();
  say(step ? `Undid ${step.what ?? "the verdict on"} ${nameOf(step.cell)}.` : "There is nothing to undo.", "plain");
  return step?.cell;
}
