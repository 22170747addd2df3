// The panel beside the grid: the chosen cell's name at once, and its explanation when that has loaded.

import { remember } from "./cells.js";
import { $, clip, make } from "./dom.js";
import { refresh } from "./editor.js";
import { current } from "./outbox.js";
import { link, load, oneAtATime } from "./requests.js";

export const panel = $("#panel");
const body = $("#explanation");
let shown = null;
let address = null;
let wanted = null;
let filling = Promise.resolve();

export function explain(cell) {
  const now = cell && current(cell);
  const names = JSON.parse($("#grid").dataset.keyNames);
  $("[data-name]", panel).textContent = now ? clip(now.column, 80) : "No such row in the source";
  $("[data-key]", panel).textContent = !now ? "" : names.map((name, at) => `${name}: ${clip(now.key[at], 100)}`).join(", ") || `row ${now.row}`;
  Object.assign($("[data-state]", panel), { className: `badge ${now?.state}`, textContent: now?.isPending ? "saving…" : (now?.state ?? "") });
  const url = now && link(["tables", now.table, "cell"], { instance: now.instance, row: now.row, column: now.column });
  if (url === address) return;
  [shown, address, wanted] = [now, url, url];
  // At once, so that the last row's text is never read as this row's.
  body.replaceChildren(url ? make("p", { className: "muted" }, "Loading…") : "");
  panel.scrollTop = 0;
  filling = fill();
}

/** Resolves once the chosen cell's explanation, and with it its whole value, has come or failed to. */
export const explained = () => filling;

/** One request at a time, and only for the cell chosen last: a held arrow key must not flood the server. */
const fill = oneAtATime(async () => {
  const [url, cell] = [wanted, shown];
  if (!url) return;
  const parts = await load(url).then(
    (page) => page.body.children,
    (error) => [make("p", { className: "notice bad" }, error.message)],
  );
  if (wanted !== url) return;
  body.replaceChildren(...parts);
  const data = $("[data-cell]", body)?.dataset.cell;
  if (!data) return (address = null);
  remember({ ...JSON.parse(data), table: cell.table, key: cell.key });
  refresh();
});

body.addEventListener("click", (event) => {
  const more = event.target.closest("[data-in-panel]");
  if (!more) return;
  event.preventDefault();
  wanted = more.href;
  fill();
});
