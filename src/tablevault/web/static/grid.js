// Move through the grid, explain the chosen cell, and correct it.

import { $, load, post, say } from "./page.js";

const panel = $("#panel");
const chosen = () => $("#grid td[aria-selected]");
const rows = () => [...document.querySelectorAll("#grid tbody tr")];
const rowAt = (position) => $(`#grid tr[data-row="${position}"]`);
const columnOf = (cell) => $("#grid thead tr").cells[cell.cellIndex].dataset.column;

// Each action waits for the one before it, so a key that is typed ahead acts on the row it was meant for.
let queue = Promise.resolve();
function inTurn(action) {
  queue = queue.then(action).catch((error) => say(error.message));
}

let explaining = Promise.resolve();
let wanted = null;

function choose(cell) {
  if (!cell?.matches("td[role]")) return;
  for (const each of document.querySelectorAll("#grid td[tabindex]")) {
    each.removeAttribute("aria-selected");
    each.removeAttribute("tabindex");
  }
  cell.setAttribute("aria-selected", "true");
  cell.tabIndex = 0;
  cell.focus({ preventScroll: true });
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (!panel.hidden) explain();
}

function explain() {
  const cell = chosen();
  const place = { row: cell.parentElement.dataset.row, column: columnOf(cell) };
  const [source, address] = [$("#grid").dataset.explains, location.href].map((each) => new URL(each, location));
  for (const [name, value] of Object.entries(place)) {
    source.searchParams.set(name, value);
    address.searchParams.set(name, value);
  }
  history.replaceState(null, "", address);
  fill(source);
}

/** One request at a time, and only for the cell chosen last: a held arrow key must not flood the server. */
function fill(url) {
  wanted = url;
  panel.inert = true;
  explaining = explaining.then(async () => {
    if (wanted !== url) return;
    const parts = await load(url).then(
      (page) => page.body.children,
      (error) => [Object.assign(document.createElement("p"), { className: "notice bad", textContent: error.message })],
    );
    if (wanted !== url) return;
    panel.replaceChildren(...parts);
    panel.scrollTop = 0;
    panel.inert = false;
  });
}

async function open() {
  if (panel.hidden) {
    panel.hidden = false;
    choose(chosen() ?? $("#grid td[role]"));
  }
  await explaining;
}

function close() {
  panel.hidden = true;
  history.replaceState(null, "", withoutCell(location.href));
  chosen()?.focus();
}

function withoutCell(url) {
  const address = new URL(url, location);
  address.searchParams.delete("row");
  address.searchParams.delete("column");
  address.searchParams.set("page", $("#grid").dataset.page);
  return address;
}

async function show(url) {
  const { scrollTop, scrollLeft } = $(".rows");
  $("#sheet").replaceWith($("#sheet", await load(url)));
  $(".rows").scrollTo(scrollLeft, scrollTop);
  history.replaceState(null, "", url);
}

async function turn(direction, end = 0) {
  const link = $(`.foot a[rel=${direction}]`);
  if (!link) return false;
  const index = chosen()?.cellIndex ?? 1;
  await show(link.href);
  choose(rows().at(end)?.cells[index]);
  return true;
}

async function move(down, right) {
  const cell = chosen();
  if (!cell) return choose($("#grid td[role]"));
  const row = rows()[cell.parentElement.sectionRowIndex + down];
  if (row) return choose(row.cells[cell.cellIndex + right]);
  await (down > 0 ? turn("next") : turn("prev", -1));
}

/** A correction makes a new instance, in which the row may sort elsewhere or no longer match the filters. */
async function write(form, url, advance) {
  const { cellIndex, parentElement: row } = chosen();
  const problem = $("[role=alert]", form);
  let instance;
  try {
    ({ instance } = await (await post(url, form)).json());
  } catch (error) {
    problem.textContent = error.message;
    problem.hidden = false;
    return;
  }
  sessionStorage.reason = form.elements.reason.value;
  const address = withoutCell(location.href);
  if (address.searchParams.has("instance")) address.searchParams.set("instance", instance);
  await show(address);
  say(advance ? "Corrected." : "Correction withdrawn.", "good");
  const next = rowAt((advance ? row.nextElementSibling : row)?.dataset.row);
  if (next) return choose(next.cells[cellIndex]);
  const inPlace = rows()[row.sectionRowIndex] ?? rows().at(-1);
  if (!inPlace) return close();
  choose(inPlace.cells[cellIndex]);
  if (advance && inPlace.dataset.row === row.dataset.row) await move(1, 0);
}

async function edit() {
  await open();
  const field = $("[name=value]", panel);
  field?.focus();
  field?.select();
}

function pick(button) {
  if (!button) return;
  const { value, reason, null: isNull } = button.form.elements;
  for (const each of panel.querySelectorAll("[data-choice]")) each.ariaPressed = each === button;
  value.value = button.dataset.choice;
  isNull.checked = false;
  reason.value ||= sessionStorage.reason ?? "";
  reason.focus();
  reason.select();
}

const KEYS = {
  ArrowDown: () => move(1, 0),
  ArrowUp: () => move(-1, 0),
  ArrowLeft: () => move(0, -1),
  ArrowRight: () => move(0, 1),
  j: () => move(1, 0),
  k: () => move(-1, 0),
  h: () => move(0, -1),
  l: () => move(0, 1),
  "]": () => turn("next"),
  "[": () => turn("prev"),
  // An earlier key that was still waiting may have moved the focus into the form.
  Enter: () => (document.activeElement.matches("#panel input, #panel textarea") ? $("form", panel).requestSubmit() : open()),
  Escape: close,
  e: edit,
  "/": () => $("[name=q]").select(),
  "?": () => $("#keys").showModal(),
};
for (let digit = 1; digit <= 9; digit++) {
  KEYS[digit] = async () => {
    await open();
    pick(panel.querySelectorAll("[data-choice]")[digit - 1]);
  };
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("#keys").open) return;
  if (target.matches("input, textarea, select")) {
    if (key === "Escape") {
      target.blur();
      chosen()?.focus();
    } else if (key === "Enter" && !event.shiftKey && target.matches("textarea")) {
      event.preventDefault();
      target.form.requestSubmit();
    }
    return;
  }
  if (key === "Enter" && target.closest("a, button, summary")) return;
  if (key.startsWith("Arrow") && panel.contains(target)) return;
  if (!Object.hasOwn(KEYS, key) || (!rows().length && !"/?".includes(key))) return;
  event.preventDefault();
  inTurn(KEYS[key]);
});

document.addEventListener("click", (event) => {
  const target = event.target.closest("#grid td[role], [data-choice], [data-close], [data-keys], [data-in-panel]");
  if (!target) return;
  event.preventDefault();
  if (target.matches("td")) {
    panel.hidden = false;
    choose(target);
  } else if (target.matches("[data-choice]")) pick(target);
  else if (target.matches("[data-close]")) close();
  else if (target.matches("[data-keys]")) $("#keys").showModal();
  else fill(target.href);
});

// Tab reaches the grid at its first cell.
document.addEventListener("focusin", ({ target }) => {
  if (target.matches("#grid td[role]") && !chosen()) choose(target);
});

panel.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  const withdraws = event.submitter?.hasAttribute("formaction");
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  // The keys that follow belong to the grid, not to the field that is about to go.
  const field = document.activeElement;
  chosen().focus();
  inTurn(async () => {
    try {
      await write(form, withdraws ? event.submitter.formAction : form.action, !withdraws);
    } finally {
      form.ariaBusy = null;
    }
    if (!panel.inert && form.isConnected) field.focus();
  });
});

if (chosen()) {
  panel.hidden = false;
  chosen().scrollIntoView({ block: "center", inline: "nearest" });
  choose(chosen());
}
