// The keyboard. Every command runs at once, in the order typed, and text never runs as commands.

import { $, $$, make, say } from "./dom.js";

const FIELDS = "input, textarea, select";
const PAUSE_MS = 900;
const LONGEST_LAG_MS = 3000;
const STEPS = { ArrowDown: 1, ArrowUp: -1 };
const NAMES = { ArrowUp: "↑", ArrowDown: "↓", ArrowLeft: "←", ArrowRight: "→", Escape: "Esc", " ": "Space" };

const commands = new Map();
let held = null;
let ignoredUntil = 0;

/**
 * Each is { keys, says, run, writes, shown }. One that `writes` is left out where nothing can be written, and a held
 * key does not repeat it. If `run` gives false, the key did not do what was expected, so what follows it is ignored.
 */
export function bind(list, { canWrite }) {
  const help = { keys: ["?"], says: "List the keys", run: () => $("#keys").showModal() };
  for (const command of [...list, help].filter((each) => canWrite || !each.writes)) {
    for (const key of command.keys) commands.set(key, command);
    const caps = (command.shown ?? command.keys).map((key) => make("kbd", {}, NAMES[key] ?? key));
    $("#keys dl").append(make("dt", {}, ...caps), make("dd", {}, command.says));
  }
  document.addEventListener("click", ({ target }) => target.closest("[data-keys]") && help.run());
}

/** Keep the keys that are typed until the next rows are here, and then play them. If `loading` fails, drop them. */
export async function holdKeysUntil(loading) {
  if (held) return loading.catch((error) => say(error.message));
  held = [];
  const error = await loading.then(() => null, (reason) => reason);
  const strokes = held;
  held = null;
  if (error || (strokes.length && Date.now() - strokes[0].typed > LONGEST_LAG_MS)) {
    ignoredUntil = strokes.length ? performance.now() + PAUSE_MS : 0;
    return say(error?.message ?? "The next rows were slow to come, so the keys that you typed meanwhile were ignored.");
  }
  for (const stroke of strokes) {
    if (held) held.push(stroke);
    else if (!press(stroke)) type(document.activeElement, stroke);
  }
}

/** Whether the key was dealt with here, and is not left to the browser. */
function press({ key, shiftKey, repeat, timeStamp }) {
  const target = document.activeElement;
  if (target.matches(FIELDS)) return pressInField(target, key, shiftKey, repeat);
  if (["Enter", " "].includes(key) && target.closest("a, button, summary")) return false;
  if (key.startsWith("Arrow") && target.closest("#explanation")) return false;
  const isText = key.length === 1 || key === "Enter";
  const command = commands.get(key);
  if (isText && timeStamp < ignoredUntil) return ignore(timeStamp);
  if (!command) {
    if (!isText || key === " ") return false;
    say(`“${key}” is not a key here, so what you type is ignored until you pause. Press ? for the keys.`, "warn");
    return ignore(timeStamp);
  }
  ignoredUntil = 0;
  if (!(repeat && command.writes) && command.run(key, shiftKey) === false) ignore(timeStamp);
  return true;
}

function ignore(timeStamp) {
  ignoredUntil = timeStamp + PAUSE_MS;
  return true;
}

function pressInField(field, key, shiftKey, repeat) {
  if (key === "Escape") {
    field.blur();
    field.dispatchEvent(new Event("escape", { bubbles: true }));
  } else if (key === "Enter" && !shiftKey && field.closest("#editor")) {
    if (!repeat) field.form.requestSubmit();
  } else if (key in STEPS && !shiftKey) {
    // A field that has a use for the key cancels this event.
    return !field.dispatchEvent(new CustomEvent("step", { detail: STEPS[key], cancelable: true }));
  } else return false;
  return true;
}

/** Do with a held key what the browser would have done. */
function type(field, { key, shiftKey }) {
  const fields = $$("#editor textarea, #editor [name=reason]");
  if (!fields.includes(field)) return;
  if (key === "Tab") {
    const next = fields[fields.indexOf(field) + (shiftKey ? -1 : 1)];
    next?.focus();
    return next?.matches("input") && next.select();
  }
  const { selectionStart: start, selectionEnd: end } = field;
  if (key === "Backspace") field.setRangeText("", start === end ? Math.max(0, start - 1) : start, end, "end");
  else if (key === "Enter" || [...key].length === 1) field.setRangeText(key === "Enter" ? "\n" : key, start, end, "end");
  else return;
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("#keys").open) return;
  const { key, shiftKey, repeat, timeStamp } = event;
  const stroke = { key, shiftKey, repeat, timeStamp, typed: Date.now() };
  if (held && !repeat) held.push(stroke);
  if (held || press(stroke)) event.preventDefault();
});

document.addEventListener("pointerdown", () => (ignoredUntil = 0));
