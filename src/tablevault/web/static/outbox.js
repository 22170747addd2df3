// Verdicts on their way to the vault. Each is bound to its cell and value when it is given, and they are sent in order.
//
// A verdict is { id, operation, action, cell, value, reason, anyway, shows, undoes, problem }. `action` is the route, and
// `shows` is how the cell looks until it is saved. The list outlives a move to another page of this tab.

import { idOf, newest, remember } from "./cells.js";
import { link, oneAtATime, post } from "./requests.js";
import { keep, recall } from "./storage.js";

const RETRY_MS = 2000;
const MOST_SAVES = 500;

let verdicts = recall("verdicts");
/** What an undo needs of each verdict that was saved: { id, operation, cell }, with the cell as it was then. */
const saves = recall("saves");

/** Fires `change` when the list has changed, and `saved` after each save. */
export const outbox = new EventTarget();
/** Why nothing can be sent just now. */
export let stall = null;
/** For each table, the checks that it failed after its last save. A verdict that breaks a check is saved all the same. */
export const failedChecks = new Map();

export const waiting = () => verdicts.filter((each) => !each.problem);
export const failed = () => verdicts.filter((each) => each.problem);
const isOn = (cell) => (verdict) => idOf(verdict.cell) === idOf(cell);
/** The page names each operation, so a verdict that is sent twice is saved once. */
const newId = () => `page-${crypto.randomUUID()}`;

/** The cell as the user should see it: with their last verdict, saved or not. */
export function current(cell) {
  const own = verdicts.filter(isOn(cell));
  const pending = own.findLast((each) => !each.problem);
  return { ...newest(cell), ...pending?.shows, isPending: Boolean(pending), isUnsaved: own.some((each) => each.problem) };
}

export function send(action, cell, fields) {
  const verdict = { id: newId(), operation: newId(), action, cell: newest(cell), ...fields };
  verdicts = [...verdicts.filter((each) => !(each.problem && isOn(cell)(each))), verdict];
  changed();
  return verdict;
}

/** Drop a verdict that has not been sent. Of one that has, send the reverse, which makes the cell look like `shows`. */
export function takeBack(id, shows) {
  const [verdict, save] = [verdicts, saves].map((list) => list.find((each) => each.id === id));
  if (verdict && (verdict.problem || !verdict.isSent)) return discard(verdict);
  if (!verdict && !save) return;
  const { cell } = verdict ?? saves.findLast(isOn(save.cell));
  verdicts.push({ id: newId(), operation: newId(), action: "undo", cell, undoes: id, shows });
  changed();
}

/** Wait until no verdict is on its way. Gives whether all were saved. */
export async function settled() {
  while (waiting().length && !stall) await new Promise((done) => outbox.addEventListener("change", done, { once: true }));
  return !verdicts.length;
}

export function discard(verdict) {
  verdicts = verdicts.filter((each) => each !== verdict);
  changed();
}

/** Send it again, past the doubt or the conflict that the user has now read. */
export function insist(verdict) {
  const { status, cell } = verdict.problem;
  Object.assign(verdict, { operation: newId(), isSent: false, problem: null, cell: cell ?? verdict.cell, anyway: verdict.anyway || status === 422 });
  // A confirmation would leave the other author's value standing, so say which value is meant.
  if (cell && verdict.action === "confirm" && cell.text !== verdict.shows.text) {
    Object.assign(verdict, { action: "correct", value: verdict.shows.text, anyway: true });
    verdict.shows.state = "corrected";
  }
  changed();
}

const flush = oneAtATime(async () => {
  for (let verdict; (verdict = waiting()[0]); ) {
    verdict.isSent = true;
    announce();
    try {
      saved(verdict, await post(link(["tables", verdict.cell.table, verdict.action]), fieldsOf(verdict)));
      stall = null;
    } catch (error) {
      // 403 is about the server, such as one that was started again with a new token, and not about the verdict.
      stall = error.status && error.status !== 403 ? null : error.message;
      if (!stall) refused(verdict, error);
    }
    announce();
    if (stall) await new Promise((done) => setTimeout(done, RETRY_MS));
  }
});

function fieldsOf({ operation, cell, value, reason, anyway, undoes }) {
  const undoing = saves.find((each) => each.id === undoes)?.operation;
  const fields = { process_id: operation, instance: cell.instance, row: cell.row, column: cell.column, exact: "on" };
  const given = { value: value ?? undefined, null: value === null ? "on" : undefined, anyway: anyway ? "on" : undefined, reason, undoing };
  return [...Object.entries(fields), ...Object.entries(given).filter(([, each]) => each !== undefined)];
}

function saved(verdict, outcome) {
  const cell = { ...outcome.cell, table: verdict.cell.table, key: verdict.cell.key };
  remember(cell);
  failedChecks.set(cell.table, cell.failedChecks);
  saves.push({ id: verdict.id, operation: outcome.process_id, cell: { ...cell, text: "", isWhole: false } });
  keep("saves", saves.slice(-MOST_SAVES));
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

/** Whether the list will survive a move to another page. A very long value may not fit. */
export let isStored = true;

function announce() {
  if (isLeft) return;
  isStored = keep("verdicts", verdicts);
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
