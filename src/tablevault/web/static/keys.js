// The keyboard. Every command runs at once, in the order typed, and text never runs as commands.

import { $, make, say } from "./dom.js";
import { replay } from "./held.js";

const FIELDS = "input, textarea, select";
const PAUSE_MS = 900;
const LONGEST_LAG_MS = 3000;
const STEPS = { ArrowDown: 1, ArrowUp: -1 };
const NAMES = { ArrowUp: "↑", ArrowDown: "↓", ArrowLeft: "←", ArrowRight: "→", Escape: "Esc", " ": "Space" };
const MODIFIERS = ["Shift", "Control", "Alt", "AltGraph", "Meta", "CapsLock"];
/** With Ctrl, these act on a field, and so must wait their turn. Other shortcuts are the browser's. */
const EDITS = /^(a|x|z|Home|End|Arrow\w+|Backspace|Delete)$/;

const commands = new Map();
let typing = null;
let held = null;
let awaited = null;
let ignoredUntil = 0;

/**
 * Each is { keys, says, run, writes, shown }. One that `writes` is left out where nothing can be written, and a held
 * key does not repeat it. If `run` gives false, the key did not do what was expected, so what follows it is ignored.
 * Text that is pasted outside a field goes to the one that `edit` opens. So do letters, while `takesLetters()`.
 */
export function bind(list, { canWrite, edit, takesLetters }) {
  const help = { keys: ["?"], says: "List the keys", run: () => $("#keys").showModal() };
  for (const command of [...list, help].filter((each) => canWrite || !each.writes)) {
    for (const key of command.keys) commands.set(key, command);
    const caps = (command.shown ?? command.keys).map((key) => make("kbd", {}, NAMES[key] ?? key));
    $("#keys dl").append(make("dt", {}, ...caps), make("dd", {}, command.says));
  }
  typing = canWrite ? { edit, takesLetters } : null;
  document.addEventListener("click", ({ target }) => target.closest("[data-keys]") && help.run());
}

/** Keep what is typed until `loading` is done, and then play it. If that fails, or took over `longestLag`, drop it. */
export async function holdKeysUntil(loading, longestLag = LONGEST_LAG_MS) {
  held ??= [];
  awaited = loading;
  const error = await loading.then(() => null, (reason) => reason);
  if (awaited !== loading) return;
  const strokes = held;
  held = awaited = null;
  if (error) return drop(strokes, error.message);
  if (strokes.length && Date.now() - strokes[0].typed > longestLag) {
    return drop(strokes, "The next rows were slow to come, so the keys that you typed meanwhile were ignored.");
  }
  for (const stroke of strokes) {
    if (held) held.push(stroke);
    else if (!press(stroke) && !replay(document.activeElement, stroke)) {
      return drop(strokes, "Not all that you typed while waiting could be entered. Check the form before you save.");
    }
  }
}

function drop(strokes, message) {
  if (strokes.length) ignore(performance.now());
  say(message);
}

/** Whether the key was dealt with here, and is not left to the browser. */
function press(stroke) {
  const { key, pasted, shiftKey, isShortcut, repeat, timeStamp } = stroke;
  const target = document.activeElement;
  if (target.matches(FIELDS)) return !isShortcut && pressInField(target, key, shiftKey, repeat);
  if (isShortcut && (key !== "z" || shiftKey)) return false;
  if (["Enter", " "].includes(key) && target.closest("a, button, summary")) return false;
  if (key.startsWith("Arrow") && target.closest("#explanation")) return false;
  const isText = !isShortcut && (key.length === 1 || key === "Enter" || Boolean(pasted));
  if (isText && timeStamp < ignoredUntil) return ignore(timeStamp);
  if (typing && (pasted || (isText && /^\p{L}$/u.test(key) && typing.takesLetters()))) return startTyping(stroke);
  const command = commands.get(isShortcut ? "Ctrl+Z" : key);
  if (!command) {
    if (!isText || key === " " || pasted) return false;
    say(`“${key}” is not a key here, so what you type is ignored until you pause. Press ? for the keys.`, "warn");
    return ignore(timeStamp);
  }
  ignoredUntil = 0;
  if (!(repeat && command.writes) && command.run(key, shiftKey) === false) ignore(timeStamp);
  return true;
}

function startTyping(stroke) {
  if (typing.edit() === false) return ignore(stroke.timeStamp);
  if (held) held.push(stroke);
  else replay(document.activeElement, stroke);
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

function receive(event, stroke) {
  Object.assign(stroke, { timeStamp: event.timeStamp, typed: Date.now() });
  if (held && !stroke.repeat) held.push(stroke);
  if (held || press(stroke)) event.preventDefault();
}

document.addEventListener("keydown", (event) => {
  const { key, shiftKey, repeat } = event;
  const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  const isBrowsers = isShortcut && (event.altKey || !EDITS.test(key));
  if (isBrowsers || MODIFIERS.includes(key) || event.isComposing || $("#keys").open) return;
  receive(event, { key, shiftKey, isShortcut, repeat });
});

document.addEventListener("paste", (event) => {
  const pasted = event.clipboardData.getData("text/plain");
  if (pasted && !$("#keys").open) receive(event, { key: "Paste", pasted });
});

// A click may choose another cell, for which the waiting keys were not meant.
document.addEventListener("pointerdown", () => {
  ignoredUntil = 0;
  if (held?.splice(0).length) say("You clicked while keys were waiting, so they were ignored.");
});
