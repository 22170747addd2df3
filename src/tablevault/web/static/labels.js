// The buttons for a column's labels, and finding one in a long list by a part of it.

import { $, make } from "./dom.js";

const MOST_BUTTONS = 12;
let listsAll = false;

export const isLong = (labels) => labels.length > MOST_BUTTONS;
export const toggleAll = () => (listsAll = !listsAll);

/** The labels that hold each word that is typed, in any order, so that "card declined" finds "declined_card". */
function matching(labels, sought) {
  const words = sought.toLowerCase().split(/[\s_-]+/);
  return labels.filter((label) => words.every((word) => label.toLowerCase().includes(word)));
}

/** Of a long list: the nine that have keys, or while typing, the first that match. */
export function offered(labels, sought) {
  return matching(labels, sought).slice(0, listsAll ? Infinity : isLong(labels) && !sought ? 9 : MOST_BUTTONS);
}

/** The label that `text` spells out, or else the only one that it matches. One letter may be a stray command. */
export function meantBy(labels, text) {
  const spelt = labels.find((label) => label === text) ?? labels.find((label) => label.toLowerCase() === text.toLowerCase());
  const found = matching(labels, text);
  return spelt ?? (found.length === 1 && text.trim().length > 1 ? found[0] : null);
}

export function showLabels(form, labels, sought, text) {
  const shown = offered(labels, sought);
  const more = matching(labels, sought).length - shown.length;
  const meant = sought ? meantBy(labels, text) : text;
  const box = $(".choices", form);
  if (box.dataset.offered !== JSON.stringify(shown)) {
    box.dataset.offered = JSON.stringify(shown);
    box.replaceChildren(...shown.map((label) => button(label, labels.indexOf(label) + 1)));
  }
  for (const each of box.children) each.setAttribute("aria-pressed", each.value === meant);
  if (sought) $("[aria-pressed=true]", box)?.scrollIntoView({ block: "nearest" });
  $("[data-finding]", form).hidden = !isLong(labels);
  $("[data-hint]", form).textContent = `${more ? `and ${more} more. ` : ""}${hint(sought, shown, meant)}`;
  Object.assign($("[data-all]", form), { hidden: !more && !listsAll, textContent: listsAll ? "List fewer" : "List all" });
  $("[data-literal]", form).hidden = !sought || labels.includes(text);
}

function hint(sought, shown, meant) {
  if (!sought) return "Just type part of a label to find it.";
  if (meant !== null) return "Enter takes the marked label.";
  return shown.length ? "↓ and ↑ put a label in the field." : "No label matches.";
}

function button(label, key) {
  const made = make("button", { type: "button", value: label }, key <= 9 && make("kbd", {}, `${key}`), key <= 9 && " ", label);
  made.dataset.choice = "";
  return made;
}
