// The buttons for a column's labels, and finding one in a long list by a part of it.

import { $, make } from "./dom.js";

const MOST_BUTTONS = 12;
let listsAll = false;

export const isLong = (labels) => labels.length > MOST_BUTTONS;
export const toggleAll = () => (listsAll = !listsAll);

/** The labels that hold each word that is typed, in any order, so that "card declined" finds "declined_card". */
export function matching(labels, sought) {
  const words = sought.toLowerCase().split(/[\s_-]+/);
  return labels.filter((label) => words.every((word) => label.toLowerCase().includes(word)));
}

/** Of a long list: the nine that have keys, or while typing, the first that match. */
export function offered(labels, sought) {
  return matching(labels, sought).slice(0, listsAll ? Infinity : isLong(labels) && !sought ? 9 : MOST_BUTTONS);
}

/** The labels that `sought` may stand for: the one that it spells out, or else all that match. */
export function meantBy(labels, sought) {
  const spelt = labels.find((label) => label === sought) ?? labels.find((label) => label.toLowerCase() === sought.toLowerCase());
  return spelt ? [spelt] : matching(labels, sought);
}

export function showLabels(form, labels, sought, text) {
  const shown = offered(labels, sought);
  const more = matching(labels, sought).length - shown.length;
  const meant = sought.trim() ? meantBy(labels, text) : [];
  const box = $(".choices", form);
  if (box.dataset.offered !== JSON.stringify(shown)) {
    box.dataset.offered = JSON.stringify(shown);
    box.replaceChildren(...shown.map((label) => button(label, labels.indexOf(label) + 1)));
  }
  for (const each of box.children) each.setAttribute("aria-pressed", each.value === (meant.length === 1 ? meant[0] : text));
  $("[data-finding]", form).hidden = !isLong(labels);
  $("[data-hint]", form).textContent = `${more ? `and ${more} more. ` : ""}${hint(sought, meant)}`;
  Object.assign($("[data-all]", form), { hidden: !more && !listsAll, textContent: listsAll ? "List fewer" : "List all" });
  $("[data-literal]", form).hidden = !meant.length || labels.includes(text);
}

function hint(sought, meant) {
  if (!sought.trim()) return "Just type part of a label to find it.";
  if (!meant.length) return "No label matches.";
  return meant.length === 1 ? "Enter takes the marked label." : "↓ and ↑ put a label in the field.";
}

function button(label, key) {
  const made = make("button", { type: "button", value: label }, key <= 9 && make("kbd", {}, `${key}`), key <= 9 && " ", label);
  made.dataset.choice = "";
  return made;
}
