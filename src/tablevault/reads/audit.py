"""Spend and writes by author, and the entries in the record that are worth a look."""

import datetime as dt
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, Literal

from tablevault.errors import counted
from tablevault.reads import ledger
from tablevault.store import log
from tablevault.store.ending import recover
from tablevault.store.records import OperationInfo, SegmentInfo
from tablevault.store.store import Store
from tablevault.values.text import money
from tablevault.values.wording import Branch, draw

MASS_INSTANCES, MASS_TABLES, MASS_WINDOW = 5, 3, dt.timedelta(hours=1)
FEWEST_CALLS = 10
"""Runs with fewer calls are too small to compare."""
FAILURE_JUMP, COST_JUMP = 0.2, 2.0

Kind = Literal[
    "undescribed write", "stopped by another", "mass delete", "failure rate", "cost per call", "log"
]
Operations = Mapping[str, OperationInfo]

_NOT_WRITES = ("preview", "score", "plan")
_TOTALS = ("calls", "errors", "cost", "unpriced")


@dataclass(frozen=True)
class Activity:
    """What one author did, with the operations that theirs started."""

    author: str
    writes: int
    failed: int
    """Operations that failed or were refused."""
    calls: int
    cost: float
    """USD, of the calls whose cost is known."""
    unpriced: int


@dataclass(frozen=True)
class Finding:
    kind: Kind
    reason: str
    author: str | None = None
    table: str | None = None
    process_id: str | None = None
    time: str | None = None


@dataclass(frozen=True, repr=False)
class Audit:
    authors: tuple[Activity, ...]
    findings: tuple[Finding, ...]

    def to_dict(self) -> dict[str, Any]:
        return {name: list(part) for name, part in asdict(self).items()}

    def __repr__(self) -> str:
        findings = [
            Branch(f"{each.kind}: {each.reason}" + (f" ({each.process_id})" if each.process_id else ""))
            for each in self.findings
        ]
        authors = draw(Branch("By author", [Branch(_summary(each)) for each in self.authors]))
        return f"{authors}\n{draw(Branch('Worth a look' if findings else 'Nothing stands out.', findings))}"


def _summary(each: Activity) -> str:
    parts = [counted(each.writes, "write"), counted(each.calls, "call"), money(each.cost)]
    if each.unpriced:
        parts.append(f"{counted(each.unpriced, 'call')} at an unknown cost")
    if each.failed:
        parts.append(counted(each.failed, "failed operation"))
    return f"{each.author}: {', '.join(parts)}"


def audit(store: Store) -> Audit:
    recover(store)
    segments = [info for info, _ in ledger.segments(store)]
    operations, entries, problems = store.between_commits(
        lambda: (
            {each.id: each for each in store.catalog.operations()},
            [entry for entry, _ in log.read(store.layout.log) if entry],
            log.chain_problems(store.layout.log, store.catalog.fact("log_head", "")),
        )
    )
    found = [*_undescribed(store, operations), *_stops(entries, operations), *_mass_deletes(operations)]
    found += _jumps(segments, operations)
    broken = [Finding("log", f"in operations.jsonl, {problem}") for problem in problems]
    found.sort(key=lambda each: each.time or "")
    return Audit(tuple(_activity(operations, segments)), (*broken, *found))


def _root(author: str, operations: Operations) -> str:
    return operations[author].root_author if author in operations else author


def _about(operation: OperationInfo, kind: Kind, reason: str) -> Finding:
    return Finding(kind, reason, operation.root_author, operation.table, operation.id, operation.started)


def _activity(operations: Operations, segments: Sequence[SegmentInfo]) -> Iterator[Activity]:
    payers = [_root(each.author, operations) for each in segments]
    for author in sorted({*payers, *(each.root_author for each in operations.values())}):
        own = [each for each in operations.values() if each.root_author == author]
        paid = [each for each, payer in zip(segments, payers, strict=True) if payer == author]
        yield Activity(
            author,
            writes=sum(each.status == "succeeded" and each.kind not in _NOT_WRITES for each in own),
            failed=sum(each.status == "failed" for each in own),
            calls=sum(each.calls for each in paid if not each.index),
            cost=sum((each.cost for each in paid), 0.0),
            unpriced=sum(each.unpriced for each in paid),
        )


def _undescribed(store: Store, operations: Operations) -> Iterator[Finding]:
    for info in (*store.catalog.instances(), *store.catalog.instances(archived=True)):
        operation = operations.get(info.operation)
        is_write = operation is not None and operation.kind in ("write_instance", "ingest")
        if operation and is_write and info.external and not info.description.strip():
            reason = f'{operation.root_author} wrote {counted(info.rows, "row")} to "{info.table}"'
            yield _about(operation, "undescribed write", f"{reason} from outside, with no description")


def _stops(entries: Sequence[log.Entry], operations: Operations) -> Iterator[Finding]:
    """A child that was stopped along with its parent is not listed by itself."""
    stops: dict[str | None, tuple[log.Entry, str]] = {}
    for entry in entries:
        operation, by = entry.operation, _root(entry.author, operations)
        if entry.event in ("stopped", "stop requested") and by != operation.root_author:
            stops.setdefault(operation.id, (entry, by))
    for entry, by in stops.values():
        if (operation := entry.operation).parent not in stops:
            reason = f'{by} stopped the {operation.kind} of "{operation.table}" by {operation.root_author}'
            yield Finding("stopped by another", reason, by, operation.table, operation.id, entry.time)


def _mass_deletes(operations: Operations) -> Iterator[Finding]:
    """A spree is one author's deletes, each within an hour of the one before."""
    sprees: dict[str, list[list[OperationInfo]]] = defaultdict(list)
    last: dict[str, dt.datetime] = {}
    for each in operations.values():
        if each.status == "succeeded" and each.kind in ("delete_instance", "delete_table"):
            author, time = each.root_author, dt.datetime.fromisoformat(each.started)
            if author not in last or time - last[author] > MASS_WINDOW:
                sprees[author].append([])
            sprees[author][-1].append(each)
            last[author] = time
    for author, spree in ((author, spree) for author, own in sprees.items() for spree in own):
        whole = [each for each in spree if each.kind == "delete_table"]
        instances = len(spree) - len(whole) + sum(each.arguments.get("instances", 0) for each in whole)
        if instances >= MASS_INSTANCES or len(whole) >= MASS_TABLES:
            what = counted(instances, "instance") + (f" and {counted(len(whole), 'table')}" if whole else "")
            where = ", ".join(dict.fromkeys(f'"{each.table}"' for each in spree))
            yield _about(spree[0], "mass delete", f"{author} deleted {what} in a short time ({where})")


def _price(run: SegmentInfo) -> float:
    """What each answer cost, or 0 if that is not known."""
    return 0.0 if run.unpriced or run.errors == run.calls else run.cost / (run.calls - run.errors)


def _jumps(segments: Sequence[SegmentInfo], operations: Operations) -> Iterator[Finding]:
    """A run is one builder's segments in one operation, with their totals added up."""
    runs: dict[tuple[str, str], dict[str, SegmentInfo]] = defaultdict(dict)
    for each in segments:
        own = runs[each.table_id, each.builder]
        if run := own.get(each.operation):
            own[each.operation] = run.but(**{n: getattr(run, n) + getattr(each, n) for n in _TOTALS})
        elif each.operation in operations:
            own[each.operation] = each
    for own in runs.values():
        for before, run in pairwise(run for run in own.values() if run.calls >= FEWEST_CALLS):
            operation = operations[run.operation]
            what = f'builder {run.builder} of "{operation.table}"'
            then, now = before.errors / before.calls, run.errors / run.calls
            if round(now - then, 9) >= FAILURE_JUMP:
                rates = f"{now:.0%} of its calls, up from {then:.0%}"
                yield _about(operation, "failure rate", f"{what} failed in {rates}")
            then, now = _price(before), _price(run)
            if then and round(now / then, 9) >= COST_JUMP:
                prices = f"{money(now)} a call, up from {money(then)}"
                yield _about(operation, "cost per call", f"{what} cost {prices}")
