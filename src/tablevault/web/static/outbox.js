// Verdicts on their way to the vault. Each is bound to its cell and value when it is given, and they are sent in order.
//
// A verdict is { id, action, cell, value, reason, anyway, shows, to, undoes, problem }. `action` is the route, and `shows`
// is how the cell looks until it is saved. The list outlives a move to another page of this tab.

import { idOf, newest, remember } from "./cells.js";
import { link, oneAtATime, post } from "./requests.js";

const STORAGE = `verdicts ${document.body.dataset.vault}`;
const RETRY_MS = 2000;

let verdicts = stored();
let sending = null;
const ownSaves = new Map();

/** Fires `change` when the list has changed, and `saved` after each save. */
export const outbox = new EventTarget();
/** Why nothing can be sent just now. */
export let stall = null;

export const waiting = () => verdicts.filter((each) => !each.problem);
export const failed = () => verdicts.filter((each) => each.problem);
const isOn = (cell) => (verdict) => idOf(verdict.cell) === idOf(cell);
/** It is the operation's id too, so a verdict that is sent twice is saved once. */
const newId = () => `page-${crypto.randomUUID()}`;

/** The cell as the user should see it: with their last verdict, saved or not. */
export function current(cell) {
  const own = verdicts.filter(isOn(cell));
  const pending = own.findLast((each) => !each.problem);
  return { ...newest(cell), ...pending?.shows, isPending: Boolean(pending), isUnsaved: own.some((each) => each.problem) };
}

export function send(action, cell, fields) {
  const verdict = { id: newId(), action, cell: newest(cell), ...fields };
  verdicts = [...verdicts.filter((each) => !(each.problem && isOn(cell)(each))), verdict];
  changed();
  return verdict;
}

/** Drop a verdict that has not been sent. Of one that has, send the reverse, which makes the cell look like `shows`. */
export function takeBack(verdict, shows) {
  if (verdict !== sending && verdicts.includes(verdict)) return discard(verdict);
  if (verdict !== sending && !verdict.isSaved) return;
  const cell = verdict.isSaved ? ownSaves.get(idOf(verdict.cell)) : verdict.cell;
  verdicts.push({ id: newId(), action: "undo", cell, to: verdict.cell.instance, undoes: verdict.id, shows });
  changed();
}

export function discard(verdict) {
  verdicts = verdicts.filter((each) => each !== verdict);
  changed();
}

/** Send it again, past the doubt or the conflict that the user has now read. */
export function insist(verdict) {
  const { status, cell } = verdict.problem;
  Object.assign(verdict, { id: newId(), problem: null, cell: cell ?? verdict.cell, anyway: verdict.anyway || status === 422 });
  // A confirmation would leave the other author's value standing, so say which value is meant.
  if (cell && verdict.action === "confirm" && cell.text !== verdict.shows.text) {
    Object.assign(verdict, { action: "correct", value: verdict.shows.text, anyway: true });
    verdict.shows.state = "corrected";
  }
  changed();
}

const flush = oneAtATime(async () => {
  while ((sending = waiting()[0])) {
    const verdict = sending;
    try {
      saved(verdict, await post(link(["tables", verdict.cell.table, verdict.action]), fieldsOf(verdict)));
      stall = null;
    } catch (error) {
      stall = error.status ? null : error.message;
      if (!stall) refused(verdict, error);
    }
    announce();
    if (stall) await new Promise((done) => setTimeout(done, RETRY_MS));
  }
});

function fieldsOf({ id, cell, value, reason, anyway, to }) {
  const fields = { process_id: id, instance: cell.instance, row: cell.row, column: cell.column, exact: "on" };
  const given = { value: value ?? undefined, null: value === null ? "on" : undefined, anyway: anyway ? "on" : undefined, reason, to };
  return [...Object.entries(fields), ...Object.entries(given).filter(([, each]) => each !== undefined)];
}

function saved(verdict, outcome) {
  const cell = { ...outcome.cell, table: verdict.cell.table, key: verdict.cell.key };
  verdict.isSaved = true;
  remember(cell);
  ownSaves.set(idOf(cell), cell);
  const place = verdicts.indexOf(verdict);
  // Earlier failures on this cell are settled. Later verdicts on it were given over this one.
  verdicts = verdicts.filter((each, at) => at > place || !isOn(cell)(each));
  for (const each of verdicts.filter(isOn(cell))) each.cell = cell;
  outbox.dispatchEvent(new Event("saved"));
}

function refused(verdict, { message, status, cell }) {
  verdict.problem = { message, status, cell: cell && { ...cell, table: verdict.cell.table, key: verdict.cell.key } };
  if (cell) remember(verdict.problem.cell);
  const reverse = verdicts.find((each) => each.undoes === verdict.id);
  if (reverse) verdicts = verdicts.filter((each) => each !== verdict && each !== reverse);
}

function stored() {
  return JSON.parse(sessionStorage.getItem(STORAGE) ?? "[]");
}

/** Whether the list will survive a move to another page. A very long value may not fit. */
export let isStored = true;

function announce() {
  if (isLeft) return;
  try {
    sessionStorage.setItem(STORAGE, JSON.stringify(verdicts));
    isStored = true;
  } catch {
    sessionStorage.removeItem(STORAGE);
    isStored = false;
  }
  outbox.dispatchEvent(new Event("change"));
}

function changed() {
  announce();
  flush();
}

// The next page takes the list over. If Back brings this one to life again, its list and its cells are out of date.
let isLeft = false;
addEventListener("pagehide", () => (isLeft = true));
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

flush();
