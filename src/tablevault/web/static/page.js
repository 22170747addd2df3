// What every page does: pickers apply at once, failed checks load their rows, and verdicts that are still on their way go on being saved.

import { $, make } from "./dom.js";
import { load } from "./requests.js";
import "./tray.js";

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-submits]")) target.form.requestSubmit();
});

async function loadFaults({ target }) {
  if (!target.matches(".checks[open]")) return;
  const parts = await load(target.dataset.source).then(
    (page) => page.body.children,
    (error) => [make("p", {}, error.message)],
  );
  $(".faults", target).replaceChildren(...parts);
}
addEventListener("toggle", loadFaults, { capture: true });

// The first click of a double click may bring up the next row, which the second must not reach.
for (const type of ["mousedown", "click"]) {
  const ignoreRepeat = (event) => {
    if (event.detail < 2 || !event.target.closest("button, label")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener(type, ignoreRepeat, { capture: true });
}

// After Back, a browser fills in what was last picked or typed, which is what led away from this page.
addEventListener("pageshow", () => {
  for (const form of document.querySelectorAll("form[autocomplete=off]:not(#editor)")) form.reset();
});
