// The form in which a verdict is given. It needs nothing from the server, so it is ready for the very next key.

import { idOf, isChecked, onceConfirmed } from "./cells.js";
import { $, say, unsay } from "./dom.js";
import { isLong, meantBy, offered, showLabels, toggleAll } from "./labels.js";
import { current, outbox } from "./outbox.js";
import { give } from "./undo.js";

/**
 * Fires `given` after a verdict, `picked` after a click on a label, `left` when the user leaves a field, `draft` when
 * what is typed has changed, and `cut` when the user starts on a value of which only the start is known.
 */
export const form = $("#editor");
const { value, reason, null: isNull } = form?.elements ?? {};

/** The value that was typed or chosen for a cell, and not saved yet: { text, sought }. `sought` is what was typed. */
const drafts = new Map();
/** The reason that was typed for a cell. One that was only offered is not among them. */
const reasons = new Map();
let cell = null;
let column = null;

export const hasDraft = (each) => drafts.has(idOf(each)) || reasons.has(idOf(each));
const draft = () => drafts.get(idOf(cell));
const typedReason = () => reasons.get(idOf(cell)) ?? "";
const tell = (name) => form.dispatchEvent(new Event(name));
/** A text area has only one kind of line break. */
const isSame = (one, other) => one?.replace(/\r\n?/g, "\n") === other?.replace(/\r\n?/g, "\n");

/** `setup` is the column's { labels, isJson, obstacle }. */
export function show(chosen, setup) {
  if (!form) return;
  [cell, column] = [setup?.obstacle ? null : chosen, setup];
  form.hidden = !cell;
  document.body.classList.toggle("finding", takesLetters());
  if (!cell) return;
  reason.value = typedReason();
  fill();
}

function fill() {
  const now = current(cell);
  const text = draft() ? draft().text : now.isWhole ? now.text : "";
  if (value.value !== (text ?? "")) {
    value.value = text ?? "";
    if (document.activeElement === value) value.select();
  }
  value.readOnly = !now.isWhole && !draft();
  isNull.checked = Boolean(draft()) && text === null;
  value.placeholder = !now.isWhole ? "Loading the whole value…" : isNull.checked ? "null" : column.isJson ? "New value, as JSON" : "New value";
  decorate();
}

function decorate() {
  const now = current(cell);
  $("[data-save]", form).textContent = `${isChange() || now.state === "failed" ? "Correct" : "Confirm"} and go on`;
  $("[data-withdraw]", form).hidden = !isChecked(now) && now.state !== "lapsed";
  $("[data-discard]", form).hidden = !hasDraft(cell);
  showLabels(form, column.labels, sought(), value.value);
}

/** Beside a long list of labels, a letter starts a search for one, and is no command. */
export const takesLetters = () => Boolean(cell) && isLong(column.labels);
const sought = () => (takesLetters() && draft()?.sought) || "";

/** Put the next offered label in the field. */
function step(event) {
  const [typed, labels, by] = [sought(), offered(column.labels, sought()), event.detail];
  if (!typed || !labels.length || typed.includes("\n")) return;
  event.preventDefault();
  const at = labels.indexOf(draft().text);
  setDraft(labels.at(at < 0 ? Math.min(by, 0) : (at + by) % labels.length), typed);
}

function isChange() {
  const now = current(cell);
  return Boolean(draft()) && (!now.isWhole || now.state === "failed" || !isSame(draft().text, now.text));
}

function setDraft(text, sought) {
  drafts.set(idOf(cell), { text, sought });
  fill();
  tell("draft");
}

export function restore(text, why) {
  if (!cell) return;
  if (why) reasons.set(idOf(cell), why);
  reason.value = typedReason();
  setDraft(text);
  edit();
}

/** Forget what was typed for the cell. Gives whether there was anything. */
export function discard() {
  if (!cell || !hasDraft(cell)) return false;
  for (const each of [drafts, reasons]) each.delete(idOf(cell));
  reason.value = "";
  unsay("plain");
  fill();
  tell("draft");
  return true;
}

function refuse(message) {
  say(message, "warn");
  return false;
}

const whyNot = () => refuse(column?.obstacle ?? "No cell is chosen.");

export function edit(field = value) {
  if (!cell) return whyNot();
  field.focus();
  field.select();
  if (field.readOnly) tell("cut");
}

export const editReason = () => edit(reason);

/** Put the label with this number in the form. */
export function pick(number) {
  if (!cell) return whyNot();
  if (number > column.labels.length) return refuse(`This column has no label ${number}.`);
  setDraft(column.labels[number - 1]);
  return true;
}

/** The last correction's reason is offered for another correction, and never for the value that the cell has. */
export function offerLastReason() {
  reason.value = typedReason() || (isChange() && sessionStorage.reason) || "";
  editReason();
}

/** Save what the form shows: a changed value as a correction, and an unchanged one as a confirmation. */
export function save() {
  if (!cell) return whyNot();
  if (sought() && isChange()) {
    const label = meantBy(column.labels, draft().text);
    if (label === null) return refuse("That names no single label. Type more, choose one with ↓ and ↑, or click “Use as typed”.");
    setDraft(label);
  }
  const now = current(cell);
  const why = isChange() ? reason.value : typedReason();
  if (isChange() || (why && now.state === "corrected" && now.isWhole)) {
    const text = isChange() ? draft().text : now.text;
    give("correct", cell, { value: text, reason: why, shows: { text, isWhole: true, state: "corrected" } });
    sessionStorage.reason = why;
  } else if (now.state === "failed") return refuse("A failed cell has no value to confirm. Type or choose one.");
  else if (!now.isWhole) return refuse("The whole value has not loaded yet.");
  else give("confirm", cell, { reason: why, shows: { text: now.text, isWhole: true, state: onceConfirmed(now) } });
  unsay("warn"); // it was about this cell, and would be read as about the next
  discard();
  tell("given");
}

export const isTyped = () => Boolean(cell && draft());

/** The cell has changed, or more of it is known. */
export function refresh() {
  if (cell) fill();
}

function onInput({ target }) {
  if (target === value) setDraft(value.value, value.value);
  else if (target === isNull && isNull.checked) setDraft(null); // whichever was given last counts
  else if (target === isNull) drafts.delete(idOf(cell));
  else if (reason.value) reasons.set(idOf(cell), reason.value);
  else reasons.delete(idOf(cell));
  fill();
  tell("draft");
}

function onClick({ target }) {
  const choice = target.closest("[data-choice], [data-literal]");
  if (choice) {
    setDraft(choice.matches("[data-literal]") ? value.value : choice.value);
    tell("picked");
  } else if (target.matches("[data-all]")) {
    toggleAll();
    decorate();
    tell("left");
  } else if (target.matches("[data-withdraw], [data-discard]")) {
    if (target.matches("[data-withdraw]")) give("withdraw", cell, { shows: { state: "" } });
    discard();
    tell("left");
  }
}

if (form) {
  form.addEventListener("input", onInput);
  form.addEventListener("click", onClick);
  value.addEventListener("step", step);
  value.addEventListener("focus", () => value.readOnly && tell("cut"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    save();
  });
  form.addEventListener("escape", () => {
    if (hasDraft(cell)) say("What you typed is kept, and not saved. Esc again discards it.", "plain");
    tell("left");
  });
  outbox.addEventListener("change", refresh);
  addEventListener("beforeunload", (event) => drafts.size + reasons.size && event.preventDefault());
}
