// A comparison: say which side is right, see the paired result, and promote the version that won.

import { isChecked, onceConfirmed } from "./cells.js";
import { $, $$, say } from "./dom.js";
import { current, outbox, settled } from "./outbox.js";
import { oneAtATime, post, reload } from "./requests.js";
import { give, undo } from "./undo.js";

const cellOf = (line) => JSON.parse(line.dataset.cell);

function paint() {
  for (const line of $$(".change[data-cell]")) {
    const cell = current(cellOf(line));
    const sides = $$("[data-text]", line);
    for (const side of sides) {
      const isRight = isChecked(cell) && JSON.parse(side.dataset.text) === cell.text;
      side.classList.toggle("right", isRight);
      $("button", side)?.setAttribute("aria-pressed", isRight);
    }
    const isNeither = isChecked(cell) && !sides.some((each) => each.matches(".right"));
    $("[data-verdict]", line).textContent = cell.isUnsaved ? "not saved" : isNeither ? `verdict: ${cell.text}` : "";
  }
}

function prefer(side) {
  const cell = cellOf(side.closest(".change"));
  const now = current(cell);
  const text = JSON.parse(side.dataset.text);
  const reason = "chosen in a comparison";
  if (text !== now.text || now.state === "failed") {
    give("correct", cell, { value: text, reason, anyway: true, shows: { text, state: "corrected" } });
  } else give("confirm", cell, { reason, shows: { text, state: onceConfirmed(now) } });
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-text] button")) prefer(target.closest("[data-text]"));
  else if (target.matches("[data-undo]")) undo();
});

// Promoting, and applying corrections, must take in every verdict that was given here.
document.addEventListener("click", async (event) => {
  const { target } = event;
  if (!target.matches("[data-promote], [data-apply]")) return;
  event.preventDefault();
  target.disabled = true;
  try {
    if (!(await settled())) throw new Error("Some verdicts are not saved. Save or discard them first.");
    if (target.dataset.promote) await post(target.dataset.promote, { version: target.value });
    location.assign(target.href ?? $("#paired").dataset.page);
  } catch (error) {
    say(error.message);
    target.disabled = false;
  }
});

const recount = oneAtATime(() => reload("#paired"));
outbox.addEventListener("saved", recount);
outbox.addEventListener("change", paint);
paint();
