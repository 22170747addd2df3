"""What a `forget` erased, or would erase, by table."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import compress
from typing import Any

import numpy as np

from tablevault.errors import counted
from tablevault.provenance.keys import rows_with_keys
from tablevault.provenance.sources import InstanceSource
from tablevault.store.calls import cost_of
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance
from tablevault.store.records import Correction, TableInfo
from tablevault.values import tagged
from tablevault.values.column import positions
from tablevault.values.text import money, shorten
from tablevault.values.wording import Branch, draw, encodable
from tablevault.writes.forget.losses import Loss, Losses, row_edges
from tablevault.writes.forget.plan import ForgetPlan
from tablevault.writes.forget.quotes import quoting_columns


@dataclass(frozen=True)
class TableLoss:
    instances: int
    """How many lose rows or cells."""
    rows: int
    """The most that any one of them loses."""
    cells: int
    """Likewise, of the other rows' cells, which become failed."""
    calls: int
    unused_calls: int
    """Those of `calls` that no instance used, such as a preview's."""
    corrections: int
    by_column: tuple[str, ...]
    """The builders all of whose cells may have read the rows."""
    cost: float | None
    """USD that the current instance's failed cells cost to make. None if that is unknown."""
    classifiers: tuple[str, ...] = ()
    """The columns whose cascade may have learnt from the rows."""
    other_verdicts: tuple[tuple[Any, str], ...] = ()
    """The key and the column of each of `corrections` that is on a row which stays."""

    def __str__(self) -> str:
        counts = (self.rows, self.cells, self.calls, self.corrections)
        pairs = zip(counts, ("row", "other cell", "call", "correction"), strict=True)
        text = ", ".join(counted(count, word) for count, word in pairs if count)
        return f"{text}, in {counted(self.instances, 'instance')}" if self.instances else text


@dataclass(frozen=True, repr=False)
class Forgotten:
    table: str
    dry_run: bool
    tables: dict[str, TableLoss]
    notes: tuple[str, ...] = ()
    process_id: str | None = None

    @property
    def rows(self) -> int:
        """Of the table that was named."""
        return self.tables[self.table].rows if self.table in self.tables else 0

    @property
    def cost(self) -> float | None:
        """About what `refresh` will pay, in USD. None if that is unknown."""
        costs = [each.cost for each in self.tables.values()]
        return None if None in costs else sum(filter(None, costs), 0.0)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"rows": self.rows, "cost": self.cost}

    def __repr__(self) -> str:
        details = {f"{name}: {each}": _details(each) for name, each in self.tables.items()}
        branches = [Branch(text, list(map(Branch, lines))) for text, lines in details.items()]
        title = ("Would erase" if self.dry_run else "Erased") + ("" if branches else " nothing")
        return encodable("\n".join([draw(Branch(title, branches)), *self.notes]))


def _details(loss: TableLoss) -> Iterator[str]:
    if loss.by_column:
        yield f"every cell of {', '.join(loss.by_column)} may have read the rows, so all are erased"
    if loss.classifiers:
        yield (
            f"the cascade of {', '.join(loss.classifiers)} may have learnt from the rows, so its classifier "
            "and all its predicted cells are erased, and need a new audit"
        )
    if loss.other_verdicts:
        cells = ", ".join(f"{shorten(key)} ({column})" for key, column in loss.other_verdicts)
        yield f"these rows stay, and lose a verdict that rested on the rows or quotes them: {cells}"
    if loss.unused_calls:
        yield f"no instance uses {loss.unused_calls:,} of the calls, so they cannot be told apart by row"
    if loss.cost != 0:
        price = "at an unknown cost" if loss.cost is None else f"for about {money(loss.cost)}"
        yield f"refresh makes the cells again, {price}"


def report(plan: ForgetPlan, name: str, notes: Sequence[str] = (), *, dry_run: bool) -> Forgotten:
    known, covered = plan.losses.store.catalog.tables(deleted_too=True), plan.losses.covered
    tables = sorted((each for each in known if each.id in plan.tables), key=lambda t: t.id not in covered)
    found = {f"{t.name} (deleted)" if t.deleted else t.name: _table_loss(plan, t) for t in tables}
    found = {table: each for table, each in found.items() if str(each)}
    return Forgotten(name, dry_run, found, (*notes, *_limits(plan)))


def _table_loss(plan: ForgetPlan, table: TableInfo) -> TableLoss:
    losses, current = plan.losses, current_instance(plan.losses.store, table)
    ids = losses.store.catalog.instance_ids(table.id)
    borrowed = {each.info.id for each in losses.scope.borrowed}
    own = [loss for name in ids if name not in borrowed and (loss := losses.of.get(name)) and loss.size]
    segments = [each for each in plan.segments if each.info.table_id == table.id]
    history = reversed(losses.histories.get(table.id, []))
    verdicts = [each for each in history if each.id in plan.corrections and not each.withdrawn]
    return TableLoss(
        instances=len(own),
        rows=max((len(loss.dropped) for loss in own), default=0),
        cells=max((sum(len(loss.failed([name])) for name in loss.columns) for loss in own), default=0),
        calls=sum(int(each.erased.sum()) for each in segments),
        unused_calls=sum(each.unused for each in segments),
        corrections=len(verdicts),
        other_verdicts=_on_kept_rows(losses, current, verdicts) if current and verdicts else (),
        by_column=tuple(sorted({name for loss in own for name in loss.by_column})),
        cost=_cost(losses, current) if current and current.info.id in losses.of else 0.0,
        classifiers=tuple(sorted({n for loss in own for n, rows in loss.predicted.items() if len(rows)})),
    )


def _on_kept_rows(losses: Losses, now: Instance, verdicts: list[Correction]) -> tuple[tuple[Any, str], ...]:
    cells = list(dict.fromkeys((each.key, each.column) for each in verdicts))
    rows = rows_with_keys(InstanceSource(now), [key for key, _ in cells])
    stays = (rows >= 0) & ~np.isin(rows, losses.of.get(now.info.id, Loss()).dropped)
    return tuple((tagged.decode(key.encode()), column) for key, column in compress(cells, stays))


def _cost(losses: Losses, instance: Instance) -> float | None:
    info, loss, total = instance.info, losses.of[instance.info.id], 0.0
    will_return = loss.unsettled and len(loss.dropped) == info.rows and info.table_id not in losses.covered
    for builder in info.builders:
        rows = positions(info.rows) if will_return else loss.failed(builder.columns)
        if not len(rows):
            continue
        if (cost := cost_of(instance.origins(builder).take(rows), instance.layout.segment)) is None:
            return None
        total, cascade = total + cost, builder.cascade
        if cascade and cascade.predicted and not loss.predicted.keys().isdisjoint(builder.columns):
            if cascade.saved is None:
                return None
            total += cascade.saved / cascade.predicted * sum(each.audits for each in cascade.walks)
    return total


def _limits(plan: ForgetPlan) -> Iterator[str]:
    """What is left, and may still hold the rows."""
    losses, layout, said = plan.losses, plan.losses.store.layout, set[str]()
    for name, loss in losses.of.items():
        instance = losses.live[name]
        info, table = instance.info, instance.table.name
        if info.table_id in losses.covered:
            if not any(e.columns_in(info.columns, info.primary_key) for e in losses.gone(info.table_id)):
                said.add(f'instance {info.id} of "{table}" lacks the columns that tell the rows; delete it')
            said.update(
                f'the rows of "{table}" come from "{edge.table}", which keeps them; forget them there too'
                for edge in row_edges(info)
                if edge.builder and len(loss.dropped) and edge.table_id not in (None, info.table_id)
            )
        is_declared = any(e.builder is None and losses.is_harmed(info, e) for e in info.lineage)
        if is_declared or plan.written.get(name) is False:
            erased = "only its rows that have the keys or quote the rows are erased"
            said.add(f'"{table}" was written from outside, so {erased}; check the others')
    for each in losses.store.catalog.tables():
        now = current_instance(losses.store, each)
        if now and (names := ", ".join(quoting_columns(losses, plan.quotes, now))):
            said.add(f'rows that stay in "{each.name}" repeat a key or text of these ({names}); check them')
    yield from sorted(said)
    written = [*layout.code.glob("*.py")]
    for root in (layout.tables, layout.archive):
        written += [*root.glob("**/builders/*.y*ml"), *root.glob("**/code/*.py")]
    seen = {path.stat().st_ino or path: path for path in written}
    texts = {path: " ".join(path.read_text("utf-8", "replace").split()) for path in seen.values()}
    if quoting := sorted(path for path, text in texts.items() if plan.quotes.has_text(text)):
        files, example = counted(len(quoting), "builder or module file"), layout.relative(quoting[0])
        yield f"their key or text is written in {files}, which forget does not edit, such as {example}"
