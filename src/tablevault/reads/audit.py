"""Spend and writes by author, and the entries in the record that are worth a look."""

import datetime as dt
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, Literal

from tablevault.reads import ledger
from tablevault.store import log
from tablevault.store.ending import recover
from tablevault.store.records import OperationInfo, SegmentInfo
from tablevault.store.store import Store
from tablevault.values.text import money
from tablevault.values.wording import Branch, counted, draw

MASS_INSTANCES, MASS_TABLES, MASS_WINDOW = 5, 3, dt.timedelta(hours=1)
FEWEST_CALLS = 10
"""Runs with fewer calls are too small to compare."""
FAILURE_JUMP, COST_JUMP = 0.2, 2.0

Kind = Literal[
    "undescribed write", "stopped by another", "mass delete", "failure rate", "cost per call", "log"
]
Operations = Mapping[str, OperationInfo]

_NOT_WRITES = ("preview", "score", "plan")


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
    found = [
        *_undescribed(store, operations),
        *_stops(entries, operations),
        *_mass_deletes(operations),
        *_jumps(segments, operations),
    ]
    broken = [Finding("log", f"in operations.jsonl, {problem}") for problem in problems]
    return Audit(
        tuple(_activity(operations, segments)), (*broken, *sorted(found, key=lambda f: f.time or ""))
    )


def _root(author: str, operations: Operations) -> str:
    return operations[author].root_author if author in operations else author


def _about(operation: OperationInfo, kind: Kind, reason: str) -> Finding:
    return Finding(kind, reason, operation.root_author, operation.table, operation.id, operation.started)


def _activity(operations: Operations, segments: Sequence[SegmentInfo]) -> Iterator[Activity]:
    started: dict[str, list[OperationInfo]] = defaultdict(list)
    paid: dict[str, list[SegmentInfo]] = defaultdict(list)
    for operation in operations.values():
        started[operation.root_author].append(operation)
    for segment in segments:
        paid[_root(segment.author, operations)].append(segment)
    for author in sorted(started.keys() | paid.keys()):
        yield Activity(
            author,
            writes=sum(
                each.status == "succeeded" and each.kind not in _NOT_WRITES for each in started[author]
            ),
            failed=sum(each.status == "failed" for each in started[author]),
            calls=sum(each.calls for each in paid[author] if not each.index),
            cost=sum((each.cost for each in paid[author]), 0.0),
            unpriced=sum(each.unpriced for each in paid[author]),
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
    for each in operations.values():
        if each.status == "succeeded" and each.kind in ("delete_instance", "delete_table"):
            own = sprees[each.root_author]
            if not own or _started(each) - _started(own[-1][-1]) > MASS_WINDOW:
                own.append([])
            own[-1].append(each)
    for author, spree in ((author, spree) for author, own in sprees.items() for spree in own):
        whole = [each for each in spree if each.kind == "delete_table"]
        instances = len(spree) - len(whole) + sum(each.arguments.get("instances", 0) for each in whole)
        if instances >= MASS_INSTANCES or len(whole) >= MASS_TABLES:
            what = counted(instances, "instance") + (f" and {counted(len(whole), 'table')}" if whole else "")
            where = ", ".join(dict.fromkeys(f'"{each.table}"' for each in spree))
            yield _about(spree[0], "mass delete", f"{author} deleted {what} in a short time ({where})")


def _started(operation: OperationInfo) -> dt.datetime:
    return dt.datetime.fromisoformat(operation.started)


@dataclass
class _Run:
    """One builder's calls in one operation."""

    operation: OperationInfo
    calls: int = 0
    errors: int = 0
    cost: float = 0.0
    unpriced: int = 0

    @property
    def failure_rate(self) -> float:
        return self.errors / self.calls

    @property
    def price(self) -> float:
        """What each answer cost, or 0 if that is not known."""
        return 0.0 if self.unpriced or self.errors == self.calls else self.cost / (self.calls - self.errors)


def _jumps(segments: Sequence[SegmentInfo], operations: Operations) -> Iterator[Finding]:
    runs: dict[tuple[str, str], dict[str, _Run]] = defaultdict(dict)
    for each in segments:
        if operation := operations.get(each.operation):
            run = runs[each.table_id, each.builder].setdefault(operation.id, _Run(operation))
            run.calls, run.errors = run.calls + each.calls, run.errors + each.errors
            run.cost, run.unpriced = run.cost + each.cost, run.unpriced + each.unpriced
    for (_, builder), own in runs.items():
        for before, run in pairwise(run for run in own.values() if run.calls >= FEWEST_CALLS):
            what = f'builder {builder} of "{run.operation.table}"'
            if round(run.failure_rate - before.failure_rate, 9) >= FAILURE_JUMP:
                rates = f"{run.failure_rate:.0%} of its calls, up from {before.failure_rate:.0%}"
                yield _about(run.operation, "failure rate", f"{what} failed in {rates}")
            if before.price and round(run.price / before.price, 9) >= COST_JUMP:
                prices = f"{money(run.price)} a call, up from {money(before.price)}"
                yield _about(run.operation, "cost per call", f"{what} cost {prices}")
