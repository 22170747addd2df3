// The rows of a review queue, loaded well before they are needed.

import { idOf } from "./cells.js";
import { $, $$ } from "./dom.js";
import { current } from "./outbox.js";
import { link, load } from "./requests.js";
import { keep, recall } from "./storage.js";

const AHEAD = 30;
const [FIRST_BATCH, BATCH] = [3, 10];

/** Each is { cell, source, answer }, the last two being elements. */
export const cards = [];
export let isComplete = false;

const seen = new Set();
let start = 0;
let loading = null;

const ASIDE = `aside ${$("#deck").dataset.rows}`;
/** The positions of the rows that were set aside. They last while the table has the same rows. */
export const aside = new Set(recall(ASIDE));

export function setAside(rows, isAside) {
  for (const row of rows) aside[isAside ? "add" : "delete"](row);
  keep(ASIDE, [...aside]);
}

function cardOf(article) {
  return { cell: JSON.parse(article.dataset.cell), source: article.children[0], answer: article.children[1] };
}

/** A cell's card, as it was in the instance in which the cell was seen. */
export async function loadCard({ table, instance, row, column }, more) {
  return cardOf($("article", await load(link(["tables", table, "queue"], { instance, row, column, ...more }))));
}

/** Put in a card that the queue did not give, such as one that had a verdict when the page was loaded. Gives its place. */
export function insert(card, index) {
  if (placeOf(card.cell) < 0) cards.splice(index, 0, card);
  seen.add(idOf(card.cell));
  return placeOf(card.cell);
}

export const placeOf = (cell) => cards.findIndex((each) => idOf(each.cell) === idOf(cell));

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
    const card = cardOf(each);
    start = Number(each.dataset.place) + 1;
    if (!seen.has(idOf(card.cell)) && !current(card.cell).isPending && !aside.has(card.cell.row)) cards.push(card);
    seen.add(idOf(card.cell));
  }
  isComplete = found.length < count;
  $("#deck").dataset.loaded = cards.length;
}
