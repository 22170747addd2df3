// The newest that this tab knows of each cell.
//
// A cell is { table, instance, sequence, failedChecks, row, key, column, text, isWhole, state }. An instance never changes,
// so `instance` and `row` name one row key for good, and the correction that the user saw there. `text` is null for null.

import { clip } from "./dom.js";

const known = new Map();

export const idOf = (cell) => JSON.stringify([cell.table, cell.key, cell.column]);
export const nameOf = (cell) => `${cell.column} of ${clip(cell.key.join(", "), 60)}`;
/** A confirmation leaves a corrected cell corrected, and settles a conflict. */
export const onceConfirmed = (cell) => (cell.state === "corrected" ? "corrected" : "confirmed");
export const isChecked = (cell) => ["corrected", "confirmed", "conflict"].includes(cell.state);

export function newest(cell) {
  const other = known.get(idOf(cell));
  return other && other.sequence >= cell.sequence ? other : cell;
}

export function remember(cell) {
  if (cell.sequence >= (known.get(idOf(cell))?.sequence ?? 0)) known.set(idOf(cell), cell);
}
