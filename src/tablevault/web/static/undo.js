// Give verdicts in a way that can be taken back, the last first.

import { nameOf } from "./cells.js";
import { say } from "./dom.js";
import { current, send, takeBack } from "./outbox.js";

const steps = [];

export function give(action, cell, fields) {
  const { text, isWhole, state } = current(cell);
  steps.push({ cell, verdict: send(action, cell, fields), shows: { text, isWhole, state } });
}

export function noteSkip(cell) {
  steps.push({ cell });
}

/** Gives the cell of the step that was undone, if there was one. */
export function undo() {
  const step = steps.pop();
  if (step?.verdict) takeBack(step.verdict, step.shows);
  say(step ? `Undid the ${step.verdict ? "verdict on" : "skip of"} ${nameOf(step.cell)}.` : "There is nothing to undo.", "plain");
  return step?.cell;
}
