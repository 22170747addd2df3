// What every page does: pickers apply at once, and verdicts that are still on their way go on being saved.

import "./tray.js";

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-submits]")) target.form.requestSubmit();
});

// After Back, a browser fills in what was last picked or typed, which is what led away from this page.
addEventListener("pageshow", () => {
  for (const form of document.querySelectorAll("form[autocomplete=off]:not(#editor)")) form.reset();
});
