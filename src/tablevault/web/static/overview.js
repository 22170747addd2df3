// Live progress, and the pause, resume and stop buttons.

import { $, load, post, say } from "./page.js";

const operations = $("#operations");
const states = (within) => $("[data-states]", within).dataset.states;

async function update() {
  const fresh = await load(operations.dataset.source);
  if (states(fresh) === states(operations)) {
    // The buttons stay, so that none loses its focus or a click.
    for (const each of fresh.querySelectorAll("[data-progress]")) document.getElementById(each.id)?.replaceWith(each);
    return;
  }
  operations.replaceChildren(...fresh.body.children);
  const page = await load(location.href);
  for (const id of ["#figures", "#tables"]) $(id).replaceWith($(id, page));
}

async function watch() {
  if (!document.hidden) await update().catch((error) => say(error.message));
  setTimeout(watch, 1000);
}

operations.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  $("button", form).disabled = true;
  try {
    await post(form.action, form);
    await update();
  } catch (error) {
    say(error.message);
  }
  $("button", form).disabled = false;
});

setTimeout(watch, 1000);
