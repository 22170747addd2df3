// Do with a key that had to wait, or with pasted text, what the browser would have done in a field.

import { $$ } from "./dom.js";

/** Gives false for a key whose effect is not known here. What was typed after it would then land in the wrong place. */
export function replay(field, { key, pasted, shiftKey, isShortcut }) {
  if (!field.matches("textarea, input:not([type=checkbox])")) return key !== "Tab";
  if (field.readOnly) return false;
  const { selectionStart: start, selectionEnd: end, value } = field;
  const before = start === end ? start - ([...value.slice(0, start)].at(-1)?.length ?? 0) : start;
  const after = start === end ? end + ([...value.slice(end)][0]?.length ?? 0) : end;
  const ends = { Home: 0, End: value.length };
  const caret = shiftKey ? undefined : (isShortcut ? ends : { ...ends, ArrowLeft: before, ArrowRight: after })[key];
  if (caret !== undefined) field.setSelectionRange(caret, caret);
  else if (isShortcut && key === "a") field.select();
  else if (isShortcut) return false;
  else if (key === "Tab") return tab(field, shiftKey);
  else if (key === "Enter" && field.matches("input")) field.form.requestSubmit();
  else if (key === "Enter") write(field, "\n", start, end);
  else if (key === "Backspace") write(field, "", before, end);
  else if (key === "Delete") write(field, "", start, after);
  else if (pasted || [...key].length === 1) write(field, pasted ?? key, start, end);
  else return false;
  return true;
}

function write(field, text, start, end) {
  field.setRangeText(text, start, end, "end");
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

function tab(field, isBack) {
  const fields = $$("textarea, [name=reason]", field.form);
  const next = fields[fields.indexOf(field) + (isBack ? -1 : 1)];
  next?.focus();
  if (next?.matches("input")) next.select();
  return Boolean(next);
}
