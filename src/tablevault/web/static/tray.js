// Keep pending and failed saves in view, on every page, and warn before they would be lost.

import { nameOf } from "./cells.js";
import { $, arrange, clip, make } from "./dom.js";
import { discard, failed, failedChecks, insist, isStored, outbox, stall, waiting } from "./outbox.js";
import { link } from "./requests.js";

const HOW_TO_SEND =
  "Your verdicts are kept in this tab, so do not close it. If the server has ended, run " +
  `\`tablevault ui --port ${location.port} --no-open\` and open the address that it prints in this tab, which sends them.`;

const stalled = make("p", { className: "problem" });
const lines = new WeakMap();
let hasSaved = false;

function render() {
  const [pending, problems] = [waiting().length, failed()];
  const words = [pending && `Saving ${pending}…`, problems.length && `${problems.length} not saved`].filter(Boolean);
  $("#saving").textContent = words.join(" · ") || (hasSaved ? "All saved" : "");
  $("#saving").className = `badge ${problems.length || stall ? "failed" : pending ? "running" : "succeeded"}`;
  const how = `${stall} ${isStored ? HOW_TO_SEND : "Your verdicts are too long to be kept once this page is left."}`;
  if (stalled.textContent !== how) stalled.textContent = how; // a selection in it must last, so that it can be copied
  arrange($("#problems"), [...(stall ? [stalled] : []), ...problems.map(lineFor), ...checkLines()]);
}

function checkLines() {
  const failing = [...failedChecks].filter(([, checks]) => checks.length);
  const words = ([table, checks]) => `Saved, and readers get it, but ${table} fails ${checks.length === 1 ? "a check" : "checks"}: ${clip(checks.join("; "), 300)}`;
  return failing.map((each) => make("p", { className: "problem warn" }, words(each)));
}

function lineFor(verdict) {
  const { cell, problem } = verdict;
  if (lines.has(problem)) return lines.get(problem);
  const meant = verdict.action === "correct" ? (verdict.value === null ? "null" : `“${clip(verdict.value, 300)}”`) : verdict.action;
  const again = problem.cell ? "Save mine instead" : problem.status === 422 ? "Save anyway" : "Try again";
  const canRetry = problem.status !== 400 && (!problem.cell || verdict.action !== "confirm" || cell.isWhole);
  const place = { instance: (problem.cell ?? cell).instance, row: (problem.cell ?? cell).row, column: cell.column, follow: 1 };
  const line = make(
    "div",
    { className: "problem row" },
    make("span", {}, make("strong", {}, `Not saved: ${nameOf(cell)}, ${meant}. `), problem.message),
    make("a", { className: "button", href: `${link(["tables", cell.table], place)}#${verdict.id}`, onclick: (event) => goTo(event, verdict) }, "Go to it"),
    canRetry && make("button", { onclick: () => insist(verdict) }, again),
    make("button", { onclick: () => discard(verdict) }, "Discard"),
  );
  lines.set(problem, line);
  return line;
}

/** A page that has the cell at hand cancels this event, and shows the cell itself. Else the link names the verdict. */
function goTo(click, verdict) {
  if (!document.dispatchEvent(new CustomEvent("revisit", { detail: verdict, cancelable: true }))) click.preventDefault();
}

outbox.addEventListener("saved", () => (hasSaved = true));
outbox.addEventListener("change", render);
render();

// The next page of this site takes the verdicts over, so only leaving it needs a warning.
let isStaying = false;
for (const type of ["click", "submit"]) {
  addEventListener(type, (event) => {
    isStaying = !event.defaultPrevented && (type === "submit" || Boolean(event.target.closest("a[href]:not([download], [target])")));
  });
}
addEventListener("beforeunload", (event) => {
  if (waiting().length + failed().length && !(isStaying && isStored)) event.preventDefault();
  isStaying = false;
});
