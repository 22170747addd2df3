// The review view: one key gives a verdict and shows the next row.

import { isChecked } from "./cells.js";
import { aside, cards, insert, isComplete, loadAhead, loadCard, placeOf, reach, setAside } from "./deck.js";
import { $, say } from "./dom.js";
import * as editor from "./editor.js";
import { bind, holdKeysUntil } from "./keys.js";
import { current, outbox, settled, waiting } from "./outbox.js";
import { oneAtATime, reload } from "./requests.js";
import { noteStep, undo } from "./undo.js";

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
  $("mark", source)?.scrollIntoView({ block: "center" });
  editor.show(card?.cell, setup);
  if (card) source.focus({ preventScroll: true });
  else document.activeElement.blur();
  paint();
}

function paint() {
  const skipped = cards.slice(0, index).filter((each) => !isChecked(current(each.cell)) && !aside.has(each.cell.row)).length;
  $("#skipped").textContent = skipped ? `${skipped} ${skipped === 1 ? "row has" : "rows have"} no verdict yet.` : "";
  $("#again").hidden = !skipped;
  Object.assign($("#aside"), { hidden: !aside.size, textContent: `Bring back the ${aside.size} set aside` });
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
  noteStep(cards[index].cell, "the skip of");
  go(index + 1);
}

function putAside() {
  if (!cards[index]) return;
  const { cell } = cards[index];
  const mark = (isAside) => {
    setAside([cell.row], isAside);
    recount();
  };
  mark(true);
  noteStep(cell, "setting aside", () => mark(false));
  go(index + 1);
}

function revisit(cell) {
  if (placeOf(cell) >= 0) go(placeOf(cell));
  return placeOf(cell) >= 0;
}

/** After a reload, the queue no longer has the row whose verdict is undone. */
function goBack() {
  const cell = undo();
  if (!cell || revisit(cell) || cell.column !== $("[name=column]").value) return;
  const loading = settled().then(() => loadCard(current(cell)));
  holdKeysUntil(loading.then((card) => go(insert(card, index))));
}

/** List more of the cells that a row was made from. */
async function widen(width) {
  const card = cards[index];
  const { source: wider } = await loadCard(card.cell, { width });
  card.source.replaceChildren(...wider.children);
  source.focus({ preventScroll: true });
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
    { keys: ["e", "F2"], says: "Type the right value. Enter saves it", writes: true, run: () => onCard(editor.edit) },
    { keys: ["r"], says: "Type a reason. Enter then confirms, and Esc goes back to choose a label", writes: true, run: () => onCard(editor.editReason) },
    { keys: ["Escape"], says: "Leave the field, and then discard what you typed", writes: true, run: () => void editor.discard() },
    { keys: ["u", "Ctrl+Z"], says: "Undo the last verdict or skip", writes: true, run: goBack },
    { keys: ["s", "ArrowRight"], says: "Skip this row", run: skip },
    { keys: ["x", "Delete"], says: "Set this row aside as unreadable, so that the estimate goes on past it", run: putAside },
    { keys: ["ArrowLeft"], says: "Look at the row before", run: () => go(index - 1) },
    { keys: ["ArrowDown", "j"], says: "Scroll the source down", run: () => scroll(LINE) },
    { keys: ["ArrowUp", "k"], says: "Scroll the source up", run: () => scroll(-LINE) },
    { keys: [" "], says: "Scroll a screenful down, or with Shift up", run: (_, isUp) => scroll(isUp ? -screenful() : screenful()) },
  ],
  { canWrite: Boolean(editor.form), edit: () => Boolean(cards[index]) && editor.edit(), takesLetters: editor.takesLetters },
);

$("[data-skip]").addEventListener("click", skip);
$("[data-aside]").addEventListener("click", putAside);
$("[data-undo]")?.addEventListener("click", goBack);
$("#aside").addEventListener("click", () => setAside([...aside], false));
source.addEventListener("click", ({ target }) => target.dataset.width && widen(target.dataset.width).catch((error) => say(error.message)));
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
  await reload("#progress", [...aside].map((row) => ["aside", row]));
  if (waiting().length) await new Promise((done) => setTimeout(done, RECOUNT_MS)); // saves come first
});
outbox.addEventListener("saved", recount);
outbox.addEventListener("change", paint);
if (aside.size) recount();
go(0);
