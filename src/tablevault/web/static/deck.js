// The rows of a review queue, loaded well before they are needed.

import { idOf } from "./cells.js";
import { $, $$ } from "./dom.js";
import { current } from "./outbox.js";
import { load } from "./requests.js";

const AHEAD = 30;
const [FIRST_BATCH, BATCH] = [3, 10];

/** Each is { cell, source, answer }, the last two being elements. */
export const cards = [];
export let isComplete = false;

const seen = new Set();
let start = 0;
let loading = null;

/** Load until the card at `index` is here, or the queue has ended. */
export async function reach(index) {
  while (index >= cards.length && !isComplete) await (loading ??= loadMore().finally(() => (loading = null)));
}

/** A failure here is not shown, since it is met again if those cards are ever needed. */
export function loadAhead(index) {
  reach(index + AHEAD).catch(() => {});
}

async function loadMore() {
  const url = new URL($("#deck").dataset.source, location);
  const count = cards.length ? BATCH : FIRST_BATCH;
  url.searchParams.set("start", start);
  url.searchParams.set("count", count);
  const found = $$("article", await load(url));
  for (const each of found) {
    const cell = JSON.parse(each.dataset.cell);
    start = Number(each.dataset.place) + 1;
    if (!seen.has(idOf(cell)) && !current(cell).isPending) cards.push({ cell, source: each.children[0], answer: each.children[1] });
    seen.add(idOf(cell));
  }
  isComplete = found.length < count;
  $("#deck").dataset.loaded = cards.length;
}
