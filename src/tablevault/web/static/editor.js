// The form in which a verdict is given. It needs nothing from the server, so it is ready for the very next key.

import { idOf, isChecked, onceConfirmed } from "./cells.js";
import { $, make, say, unsay } from "./dom.js";
import { current, outbox } from "./outbox.js";
import { give } from "./undo.js";

const MOST_BUTTONS = 12;

/** Fires `given` after a verdict, `left` when the user leaves a field, and `draft` when what is typed has changed. */
export const form = $("#editor");
const { value, reason, null: isNull } = form?.elements ?? {};

/** What was typed for a cell and not saved yet: { text, reason, sought }. `sought` is what the arrows replaced. */
const drafts = new Map();
let cell = null;
let column = null;

export const hasDraft = (each) => drafts.has(idOf(each));
const draft = () => drafts.get(idOf(cell));
const tell = (name) => form.dispatchEvent(new Event(name));
/** A text area has only one kind of line break. */
const isSame = (one, other) => one?.replace(/\r\n?/g, "\n") === other?.replace(/\r\n?/g, "\n");

/** `setup` is the column's { labels, isJson, obstacle }. */
export function show(chosen, setup) {
  if (!form) return;
  [cell, column] = [setup?.obstacle ? null : chosen, setup];
  form.hidden = !cell;
  if (!cell) return;
  reason.value = draft()?.reason ?? "";
  fill();
}

function fill() {
  const now = current(cell);
  const text = draft() ? draft().text : now.isWhole ? now.text : "";
  if (value.value !== (text ?? "")) {
    value.value = text ?? "";
    if (document.activeElement === value) value.select();
  }
  isNull.checked = Boolean(draft()) && text === null;
  value.placeholder = !now.isWhole ? "Loading the whole value…" : isNull.checked ? "null" : column.isJson ? "New value, as JSON" : "New value";
  decorate();
}

function decorate() {
  const now = current(cell);
  $("[data-save]", form).textContent = `${isChange() || now.state === "failed" ? "Correct" : "Confirm"} and go on`;
  $("[data-withdraw]", form).hidden = !isChecked(now) && now.state !== "lapsed";
  $("[data-discard]", form).hidden = !draft();
  const offered = offeredLabels();
  $("[data-hint]", form).textContent = hint(offered);
  const box = $(".choices", form);
  if (box.dataset.offered !== JSON.stringify(offered)) {
    box.dataset.offered = JSON.stringify(offered);
    box.replaceChildren(...offered.map(button));
  }
  for (const each of box.children) each.setAttribute("aria-pressed", each.value === value.value);
}

const isLongList = () => column.labels.length > MOST_BUTTONS;
const sought = () => (isLongList() && (draft()?.sought ?? draft()?.text)) || "";

/** The labels that hold each word that is typed, in any order, so that "card declined" finds "declined_card". */
function matchingLabels() {
  const words = sought().toLowerCase().split(/[\s_-]+/);
  return column.labels.filter((label) => words.every((word) => label.toLowerCase().includes(word)));
}

/** Of a long list: the nine that have keys, or while typing, the first that match. */
const offeredLabels = () => matchingLabels().slice(0, isLongList() && !sought() ? 9 : MOST_BUTTONS);

function hint(offered) {
  const more = matchingLabels().length - offered.length;
  if (!sought()) return more ? `and ${more} more: type part of a label to find it` : "";
  if (!offered.length) return "No label matches.";
  return `${more ? `and ${more} more. ` : ""}↓ and ↑ put a label in the field.`;
}

/** Put the next offered label in the field. Enter never guesses one, since a part of a label may be meant as it is. */
function step(event) {
  const [typed, offered, by] = [sought(), offeredLabels(), event.detail];
  if (!typed || !offered.length || typed.includes("\n")) return;
  event.preventDefault();
  const at = offered.indexOf(draft().text);
  setDraft(offered.at(at < 0 ? Math.min(by, 0) : (at + by) % offered.length), typed);
  fill();
}

function button(label) {
  const key = column.labels.indexOf(label) + 1;
  const made = make("button", { type: "button", value: label, title: label }, key <= 9 && make("kbd", {}, `${key}`), key <= 9 && " ", label);
  made.dataset.choice = "";
  return made;
}

function isChange() {
  const now = current(cell);
  return Boolean(draft()) && (!now.isWhole || now.state === "failed" || !isSame(draft().text, now.text));
}

function setDraft(text, sought) {
  drafts.set(idOf(cell), { text, reason: reason.value, sought });
  tell("draft");
}

export function restore(text, why) {
  if (!cell) return;
  reason.value = why ?? "";
  setDraft(text);
  fill();
  edit();
}

function dropDraft() {
  drafts.delete(idOf(cell));
  fill();
  tell("draft");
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
}

export const editReason = () => edit(reason);

/** Put the label with this number in the form. */
export function pick(number) {
  if (!cell) return whyNot();
  if (number > column.labels.length) return refuse(`This column has no label ${number}.`);
  setDraft(column.labels[number - 1]);
  fill();
  return true;
}

export function offerLastReason() {
  reason.value ||= sessionStorage.reason ?? "";
  if (draft()) draft().reason = reason.value;
  editReason();
}

/** Save what the form shows: a changed value as a correction, and an unchanged one as a confirmation. */
export function save() {
  if (!cell) return whyNot();
  const now = current(cell);
  const why = reason.value;
  if (isChange() || (why && now.state === "corrected" && now.isWhole)) {
    const text = isChange() ? draft().text : now.text;
    give("correct", cell, { value: text, reason: why, shows: { text, isWhole: true, state: "corrected" } });
  } else if (now.state === "failed") return refuse("A failed cell has no value to confirm. Type or choose one.");
  else if (!now.isWhole) return refuse("The whole value has not loaded yet.");
  else give("confirm", cell, { reason: why, shows: { text: now.text, isWhole: true, state: onceConfirmed(now) } });
  unsay("warn"); // it was about this cell, and would be read as about the next
  sessionStorage.reason = why;
  reason.value = "";
  dropDraft();
  tell("given");
}

export const isTyped = () => Boolean(cell && draft());

/** The cell has changed, or more of it is known. */
export function refresh() {
  if (cell) fill();
}

function onInput({ target }) {
  if (target === reason) return draft() && (draft().reason = reason.value);
  if (target === isNull && !isNull.checked) return dropDraft();
  setDraft(target === isNull ? null : value.value); // whichever was given last counts
  fill();
}

function onClick({ target }) {
  const choice = target.closest("[data-choice]");
  if (choice) {
    pick(column.labels.indexOf(choice.value) + 1);
    tell("picked");
  } else if (target.matches("[data-withdraw], [data-discard]")) {
    if (target.matches("[data-withdraw]")) give("withdraw", cell, { shows: { state: "" } });
    dropDraft();
    tell("left");
  }
}

if (form) {
  form.addEventListener("input", onInput);
  form.addEventListener("click", onClick);
  value.addEventListener("step", step);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    save();
  });
  form.addEventListener("escape", () => {
    dropDraft();
    tell("left");
  });
  outbox.addEventListener("change", refresh);
  addEventListener("beforeunload", (event) => drafts.size && event.preventDefault());
}
