// A table's page: choose a cell by key or by click, explain it, and give a verdict on it.

import { $, $$, say } from "./dom.js";
import * as editor from "./editor.js";
import { bind, holdKeysUntil } from "./keys.js";
import { failed, outbox, waiting } from "./outbox.js";
import { explain, explained, panel } from "./panel.js";
import { oneAtATime } from "./requests.js";
import { cellOf, chosen, find, followed, followLatest, noteAddress, paint, recount, rows, setupOf, swap } from "./sheet.js";
import { undo } from "./undo.js";

/** The last row has had its verdict. Keys that were meant for a next row must not land on it. */
let isPastEnd = false;
let turning = null;

function select(td) {
  for (const each of $$("#grid td:is([tabindex], [aria-selected])")) {
    each.removeAttribute("aria-selected");
    each.removeAttribute("tabindex");
  }
  td.setAttribute("aria-selected", "true");
  td.tabIndex = 0;
}

function choose(td) {
  if (!td?.matches("td[role]")) return;
  select(td);
  isPastEnd = false;
  td.focus({ preventScroll: true });
  keepInView();
  if (panel.hidden) return;
  explain(cellOf(td));
  editor.show(cellOf(td), setupOf(td));
  noteAddress(td);
}

const keepInView = () => chosen()?.scrollIntoView({ block: "nearest", inline: "nearest" });

function open(td = chosen() ?? $("#grid td[role]")) {
  if (!td) return false;
  panel.hidden = false;
  choose(td);
  return true;
}

function close() {
  panel.hidden = true;
  editor.show(null);
  noteAddress(null);
  chosen()?.focus();
}

/** The keys that are typed meanwhile wait for the new rows. `end` is the row to choose there. */
function turn(direction, end = 0) {
  const url = $(`.foot a[rel=${direction}]`)?.href;
  if (!url) return false;
  const index = chosen()?.cellIndex ?? 1;
  const arrive = () => {
    history.pushState(null, "", followed(url));
    choose(rows().at(end)?.cells[index]);
  };
  holdKeysUntil((turning = swap(url, arrive)));
  return true;
}

function move(down, right) {
  const td = chosen();
  if (!td) return choose($("#grid td[role]"));
  const row = rows()[td.parentElement.sectionRowIndex + down];
  if (row) choose(row.cells[td.cellIndex + right]);
  else if (down > 0) turn("next");
  else turn("prev", -1);
}

function goOn() {
  chosen().focus();
  isPastEnd = true; // until another cell is chosen
  move(1, 0);
}

function inForm(action) {
  if (!isPastEnd) return open() && action();
  say("That was the last row. Choose a cell to go on.", "plain");
  return false;
}

function revisit(cell) {
  const td = cell && find(cell);
  return Boolean(td) && open(td);
}

/** Show a refused verdict in the form again, if its cell is on this page. */
function reopen({ cell, action, value, reason }) {
  if (!revisit(cell)) return false;
  if (action === "correct") editor.restore(value, reason);
  return true;
}

const DIGITS = [..."123456789"];
bind(
  [
    { keys: ["ArrowDown", "j"], says: "Down, also across pages", run: () => move(1, 0) },
    { keys: ["ArrowUp", "k"], says: "Up", run: () => move(-1, 0) },
    { keys: ["ArrowLeft", "h"], says: "Left", run: () => move(0, -1) },
    { keys: ["ArrowRight", "l"], says: "Right", run: () => move(0, 1) },
    { keys: ["[", "]"], says: "Previous and next page", run: (key) => void turn(key === "]" ? "next" : "prev") },
    { keys: ["Enter"], says: "Explain the cell", run: () => isPastEnd || open() },
    { keys: ["e", "F2"], says: "Type a new value. Enter saves it, and goes to the next row", writes: true, run: () => inForm(editor.edit) },
    {
      keys: DIGITS,
      shown: ["1", "…", "9"],
      says: "Choose that label. Then type a reason, or just Enter",
      writes: true,
      run: (key) => inForm(() => editor.pick(Number(key)) && editor.offerLastReason()),
    },
    { keys: ["u", "Ctrl+Z"], says: "Undo the last verdict", writes: true, run: () => void revisit(undo()) },
    { keys: ["/"], says: "Search", run: () => $("[name=q]").select() },
    { keys: ["Escape"], says: "Leave the field, then discard what you typed, then close the explanation", run: () => editor.discard() || close() },
  ],
  { canWrite: Boolean(editor.form), edit: () => inForm(editor.edit), takesLetters: editor.takesLetters },
);

document.addEventListener("click", (event) => {
  const target = event.target.closest("#grid td[role], [data-close], .foot a[rel]");
  if (!target || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (target.matches("td")) open(target);
  else if (target.matches("a")) turn(target.rel);
  else close();
});

// Tab reaches the grid at its first cell.
document.addEventListener("focusin", ({ target }) => {
  if (target.matches("#grid td[role]") && !chosen()) choose(target);
});
document.addEventListener("escape", () => chosen()?.focus());
document.addEventListener("revisit", (event) => reopen(event.detail) && event.preventDefault());

editor.form?.addEventListener("given", goOn);
editor.form?.addEventListener("picked", editor.offerLastReason);
editor.form?.addEventListener("left", () => chosen().focus());
editor.form?.addEventListener("draft", paint);
editor.form?.addEventListener("cut", () => holdKeysUntil(explained(), Infinity));

/** Bring the counts up to date, or the whole sheet if it is an earlier instance's. The form is left as it is. */
const catchUp = oneAtATime(async () => {
  await turning?.catch(() => {});
  if ("latest" in $("#grid").dataset) return recount();
  const arrive = (td) => {
    if (td) select(td);
    if (document.activeElement === document.body) td?.focus();
  };
  await swap(location.href, arrive).catch(() => {});
});
outbox.addEventListener("saved", () => {
  followLatest();
  if (!waiting().length) catchUp();
});
outbox.addEventListener("change", () => {
  paint();
  if (!panel.hidden && chosen()) explain(cellOf(chosen()));
});

function openAsAddressed() {
  panel.hidden = !chosen();
  editor.show(null);
  chosen()?.scrollIntoView({ block: "center", inline: "nearest" });
  choose(chosen());
}

addEventListener("popstate", () => holdKeysUntil((turning = swap(location.href, openAsAddressed))));
// A failed save, a notice or a narrower window takes room from the grid.
new ResizeObserver(keepInView).observe($(".review"));
paint();
const refused = failed().find((each) => location.hash === `#${each.id}`);
openAsAddressed();
if (refused) reopen(refused);
