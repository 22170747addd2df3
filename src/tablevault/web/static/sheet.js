// The grid's rows: which cell each element shows, how it looks, and turning pages.

import { idOf } from "./cells.js";
import { $, $$, clip } from "./dom.js";
import { hasDraft } from "./editor.js";
import { current } from "./outbox.js";
import { load } from "./requests.js";

const CELL_WIDTH = 120;
const asLoaded = new WeakMap();
let asked = null;
let hasSaved = false;

export const rows = () => $$("#grid tbody tr");
export const chosen = () => $("#grid td[aria-selected]");
const headOf = (td) => $("#grid thead tr").cells[td.cellIndex];
/** The column's { labels, isJson, obstacle }. */
export const setupOf = (td) => JSON.parse(headOf(td).dataset.form);
const ownCells = () => $$("#grid td[role]:not(.beside)");

/** A source column's cell is given in its own table. It is null where that has no such row. */
export function cellOf(td) {
  if (!asLoaded.has(td)) {
    const [head, line] = [headOf(td).dataset, td.parentElement.dataset];
    const row = td.matches(".beside") ? td.dataset.place : line.row;
    const text = td.matches(".null") ? null : td.textContent;
    const place = { ...JSON.parse(head.place ?? $("#grid").dataset.place), row: Number(row), key: JSON.parse(line.key) };
    asLoaded.set(td, row ? { ...place, column: head.column, text, isWhole: !("cut" in td.dataset), state: td.dataset.state ?? "" } : null);
  }
  return asLoaded.get(td);
}

export const find = (cell) => ownCells().find((td) => idOf(cellOf(td)) === idOf(cell));

export function paint() {
  for (const td of ownCells()) {
    const cell = current(cellOf(td));
    const text = cell.state === "failed" ? "failed" : clip(cell.text ?? "null", CELL_WIDTH);
    const flags = { null: cell.text === null, number: td.matches(".number"), pending: cell.isPending, unsaved: cell.isUnsaved, draft: hasDraft(cell) };
    const names = [cell.state, ...Object.keys(flags).filter((name) => flags[name])].join(" ").trim();
    if (td.textContent !== text) td.textContent = text;
    if (td.className !== names) td.className = names;
    td.title = flags.draft ? "typed, and not saved" : flags.unsaved ? "not saved" : flags.pending ? "saving" : cell.state;
  }
}

/**
 * Show the rows at another address, in place, and then call `arrive`. If another address is asked for meanwhile, this
 * one is dropped. `arrive` is given the element that the chosen cell has among the new rows, if any.
 */
export async function swap(url, arrive) {
  const address = (asked = followed(url));
  address.searchParams.set("listed", $("#grid").dataset.listed);
  const page = await load(address).catch((error) => (asked === address ? Promise.reject(error) : null));
  if (asked !== address) return;
  const [{ scrollLeft, scrollTop }, cell] = [$(".rows"), chosen() && cellOf(chosen())];
  $("#sheet").replaceWith($("#sheet", page));
  const same = cell && find(cell);
  $(".rows").scrollTo(scrollLeft, same ? scrollTop : 0);
  paint();
  arrive(same);
}

/** Load the counts above the grid and in its header again. A failure leaves them: the tray tells of a lost server. */
export async function recount() {
  const state = $("#state");
  const fresh = await load(followed(state.dataset.source)).catch(() => null);
  if (!fresh || !state.isConnected) return;
  state.replaceChildren(...$("#state", fresh).children);
  for (const head of $$("#grid th[data-column]:not(.beside)")) {
    $(".spread", head)?.remove();
    head.append(...($$("[data-column]", fresh).find((each) => each.dataset.column === head.dataset.column)?.children ?? []));
  }
}

/** Put the page and the open cell in the address, for a reload or a link. */
export function noteAddress(td) {
  const address = followed(location);
  address.hash = ""; // a refused verdict, which is put in the form just once
  const { page } = $("#grid").dataset;
  const own = td && !td.matches(".beside");
  const wanted = { page: page > 1 && page, row: own && td.parentElement.dataset.row, column: own && headOf(td).dataset.column };
  for (const [name, value] of Object.entries(wanted)) value ? address.searchParams.set(name, value) : address.searchParams.delete(name);
  replaceAddress(address);
}

/** A verdict goes to the latest instance, whichever was on show. From the first, the page follows the latest. */
export function followLatest() {
  hasSaved = true;
  replaceAddress(followed(location));
}

export function followed(url) {
  const address = new URL(url, location);
  if (hasSaved) address.searchParams.delete("instance");
  return address;
}

function replaceAddress(address) {
  try {
    if (address.href !== location.href) history.replaceState(null, "", address);
  } catch {
    // A browser refuses this when it is asked very often, as by a held arrow key. Moving must go on.
  }
}
