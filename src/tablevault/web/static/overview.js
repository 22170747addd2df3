// Live progress and spend, and the pause, resume and stop buttons.

import { $, $$, arrange, say } from "./dom.js";
import { load, oneAtATime, post, reload } from "./requests.js";

const operations = $("#operations");
const states = (within) => $("[data-states]", within).dataset.states;
const SHORTEST_WAIT_MS = 700;

/** The element on the page, if its operation is in the same state. A cap that was typed is kept either way. */
function kept(fresh) {
  const shown = document.getElementById(fresh.id);
  if (shown && shown.dataset.state === fresh.dataset.state) return shown;
  const [typed, field] = [shown, fresh].map((each) => each && $("[name=max_cost]", each));
  if (typed && field) field.value = typed.value;
  return fresh;
}

const update = oneAtATime(async () => {
  const fresh = await load(operations.dataset.source);
  for (const each of $$("[data-progress]", fresh)) document.getElementById(each.id)?.replaceChildren(...each.cloneNode(true).children);
  if (states(fresh) !== states(operations)) {
    const list = $("[data-states]", operations);
    arrange(list, [...$("[data-states]", fresh).children].map(kept));
    const page = await load(location.href);
    for (const id of ["#figures", "#tables", "#spending"]) $(id).replaceWith($(id, page));
    list.dataset.states = states(fresh);
  } else if ($(".badge.running", operations)) {
    await reload("#spending");
    $("#spend").textContent = $("#spending [data-total]").dataset.total;
  }
});

/** A large vault takes longer to answer, and is asked less often. */
async function watch() {
  const start = performance.now();
  if (!document.hidden) await update().catch((error) => say(error.message));
  setTimeout(watch, Math.max(SHORTEST_WAIT_MS, 2 * (performance.now() - start)));
}

operations.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  const button = $("button", form);
  const words = button.textContent;
  Object.assign(button, { disabled: true, textContent: button.dataset.busy });
  try {
    await post(form.action, new FormData(form));
    await update();
  } catch (error) {
    say(error.message);
  }
  Object.assign(button, { disabled: false, textContent: words });
});

setTimeout(watch, SHORTEST_WAIT_MS);
