// The grid's rows: which cell each element shows, how it looks, and turning pages.

import { idOf } from "./cells.js";
import { $, $$, clip } from "./dom.js";
import { hasDraft } from "./editor.js";
import { current } from "./outbox.js";
import { load } from "./requests.js";

const CELL_WIDTH = 120;
const asLoaded = new WeakMap();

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

/** Show the rows at another address, in place. */
export async function swap(url) {
  const address = new URL(url, location);
  address.searchParams.set("listed", $("#grid").dataset.listed);
  const { scrollLeft } = $(".rows");
  const sheet = $("#sheet", await load(address));
  $("#sheet").replaceWith(sheet);
  $(".rows").scrollLeft = scrollLeft;
  paint();
}

/** Put the page and the open cell in the address, for a reload or a link. */
export function noteAddress(td) {
  const address = new URL(location);
  address.hash = ""; // a refused verdict, which is put in the form just once
  const { page } = $("#grid").dataset;
  const own = td && !td.matches(".beside");
  const wanted = { page: page > 1 && page, row: own && td.parentElement.dataset.row, column: own && headOf(td).dataset.column };
  for (const [name, value] of Object.entries(wanted)) value ? address.searchParams.set(name, value) : address.searchParams.delete(name);
  replaceAddress(address);
}

/** The address of the latest instance would name an earlier one after the first save. */
export function followLatest() {
  const address = new URL(location);
  if ("latest" in $("#grid").dataset) address.searchParams.delete("instance");
  replaceAddress(address);
}

function replaceAddress(address) {
  try {
    if (address.href !== location.href) history.replaceState(null, "", address);
  } catch {
    // A browser refuses this when it is asked very often, as by a held arrow key. Moving must go on.
  }
}
