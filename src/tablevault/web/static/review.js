// The review view: one key gives a verdict and shows the next row.

import { idOf, isChecked } from "./cells.js";
import { cards, isComplete, loadAhead, reach } from "./deck.js";
import { $, say } from "./dom.js";
import * as editor from "./editor.js";
import { bind, holdKeysUntil } from "./keys.js";
import { current, outbox, waiting } from "./outbox.js";
import { oneAtATime, reload } from "./requests.js";
import { noteSkip, undo } from "./undo.js";

const setup = JSON.parse($("#deck").dataset.form);
const source = $("#source");
const LINE = 80;
const RECOUNT_MS = 1000;
let index = 0;

function go(to) {
  index = Math.max(0, Math.min(to, cards.length));
  render();
  if (!cards[index] && !isComplete) holdKeysUntil(reach(index).then(render));
  loadAhead(index);
}

function render() {
  const card = cards[index];
  $("#deck").hidden = !card;
  $("#loading").hidden = Boolean(card) || isComplete;
  $("#end").hidden = Boolean(card) || !isComplete;
  source.replaceChildren(card?.source ?? "");
  $("#answer").replaceChildren(card?.answer ?? "");
  source.scrollTop = 0;
  editor.show(card?.cell, setup);
  if (card) source.focus({ preventScroll: true });
  else document.activeElement.blur();
  paint();
}

function paint() {
  const skipped = cards.slice(0, index).filter((each) => !isChecked(current(each.cell))).length;
  $("#skipped").textContent = skipped ? `${skipped} ${skipped === 1 ? "row has" : "rows have"} no verdict yet.` : "";
  $("#again").hidden = !skipped;
  if (!cards[index]) return;
  const cell = current(cards[index].cell);
  const isFailed = cell.state === "failed";
  Object.assign($("#answer [data-state]"), { className: `badge ${cell.state}`, textContent: cell.state });
  Object.assign($("#answer [data-value]"), { hidden: isFailed, textContent: cell.text ?? "null" });
  $("#answer [data-value]").classList.toggle("null", cell.text === null);
  $("#answer [data-error]")?.toggleAttribute("hidden", !isFailed);
}

function skip() {
  if (!cards[index]) return;
  noteSkip(cards[index].cell);
  go(index + 1);
}

function revisit(cell) {
  const place = cell ? cards.findIndex((each) => idOf(each.cell) === idOf(cell)) : -1;
  if (place >= 0) go(place);
  return place >= 0;
}

function onCard(action) {
  if (cards[index]) return action();
  if (isComplete) say("There are no more rows in this queue.", "plain");
  else go(index); // it failed to load
}

const scroll = (pixels) => source.scrollBy(0, pixels);
const screenful = () => source.clientHeight - LINE;
bind(
  [
    // With a value typed and left, Enter could mean either, so it goes back to the field.
    { keys: ["Enter"], says: "The answer is right: confirm it, and go on", writes: true, run: () => onCard(editor.isTyped() ? editor.edit : editor.save) },
    {
      keys: [..."123456789"],
      shown: ["1", "…", "9"],
      says: "That label is right: save it, and go on",
      writes: true,
      run: (key) => onCard(() => editor.pick(Number(key)) && editor.save()),
    },
    { keys: ["e"], says: "Type the right value. Enter saves it", writes: true, run: () => onCard(editor.edit) },
    { keys: ["r"], says: "Type a reason. Enter then confirms, and Esc goes back to choose a label", writes: true, run: () => onCard(editor.editReason) },
    { keys: ["u"], says: "Undo the last verdict or skip", writes: true, run: () => void revisit(undo()) },
    { keys: ["s", "ArrowRight"], says: "Skip this row", run: skip },
    { keys: ["ArrowLeft"], says: "Look at the row before", run: () => go(index - 1) },
    { keys: ["ArrowDown", "j"], says: "Scroll the source down", run: () => scroll(LINE) },
    { keys: ["ArrowUp", "k"], says: "Scroll the source up", run: () => scroll(-LINE) },
    { keys: [" "], says: "Scroll a screenful down, or with Shift up", run: (_, isUp) => scroll(isUp ? -screenful() : screenful()) },
  ],
  { canWrite: Boolean(editor.form) },
);

$("[data-skip]").addEventListener("click", skip);
$("[data-undo]")?.addEventListener("click", () => revisit(undo()));
editor.form?.addEventListener("given", () => go(index + 1));
editor.form?.addEventListener("picked", editor.save);
editor.form?.addEventListener("left", () => source.focus());
document.addEventListener("revisit", (event) => {
  const { cell, action, value, reason } = event.detail;
  if (!revisit(cell)) return;
  event.preventDefault();
  if (action === "correct") editor.restore(value, reason);
});

const recount = oneAtATime(async () => {
  await reload("#progress");
  if (waiting().length) await new Promise((done) => setTimeout(done, RECOUNT_MS)); // saves come first
});
outbox.addEventListener("saved", recount);
outbox.addEventListener("change", paint);
go(0);
