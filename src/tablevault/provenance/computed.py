"""Find what a builder gave for a cell that an author's value stands over."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tablevault.builders.shape import Shape
from tablevault.provenance.keys import as_executed, key_texts, rows_with_keys
from tablevault.provenance.sources import InstanceCache
from tablevault.provenance.verdicts import BY_HAND
from tablevault.store import calls
from tablevault.store.column_writer import patched
from tablevault.store.columns import StoredColumn
from tablevault.store.corrections import find_corrections
from tablevault.store.instances import Instance
from tablevault.store.marks import Fact, Mark
from tablevault.store.objects import Objects
from tablevault.store.records import BuilderInfo, Correction, WholeResult
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.column import Column, Rows
from tablevault.values.plain import Artifact, Failure, FailureKind, UnstorableError

NOT_COMPUTED = Failure(
    "its builder has not been asked for it; refresh the table to compute it", FailureKind.NOT_MADE
)


def is_by_hand(correction: Correction) -> bool:
    """Whether it corrects a row that no builder made."""
    return any(cell.digest == BY_HAND for cell in correction.judged)


def prediction_under(builder: BuilderInfo | None, correction: Correction) -> Mark | None:
    """The mark of the predicted cell that a correction replaced, while the builder still has that walk."""
    mark = Mark("predicted", correction.prediction) if correction.prediction else None
    return mark if mark and builder and builder.cascade and builder.cascade.walk(mark.prediction[1]) else None


def computed_cells(
    store: Store, instance: Instance, column: str, under: Mapping[int, Correction]
) -> dict[int, Any]:
    """For each row of `under`: the value, or else the `Failure`, that the cell has without its correction."""
    builder = instance.info.maker(column)
    has_calls = builder and not builder.index and (builder.segments or builder.type != "CopyBuilder")
    asked = {row: each for row, each in under.items() if has_calls and not is_by_hand(each)}
    recorded = _recorded(store, instance, builder, column, list(asked)) if builder and asked else {}
    found = {}
    for row, correction in under.items():
        if row in recorded:
            found[row] = recorded[row]
        elif (correction.failure or row in asked) and not prediction_under(builder, correction):
            found[row] = Failure(correction.failure) if correction.failure else NOT_COMPUTED
        else:
            found[row] = tagged.decode(correction.replaced.encode())
    return found


def _recorded(
    store: Store, instance: Instance, builder: BuilderInfo, column: str, rows: list[int]
) -> dict[int, Any]:
    """The cells as their rows' recorded calls gave them. A row with no such record is left out."""
    shape, place = Shape(builder.columns, builder.settings.get("dtypes", {})), builder.columns.index(column)
    origins, found = instance.origins(builder).take(np.array(rows, np.int64)), dict[int, Any]()
    for name, members in origins.rows_by_segment().items():
        records = calls.read_calls(instance.layout.segment(name), origins.number[members], ["value", "error"])
        whole: Column | None = None
        for row, record in zip((rows[at] for at in members), records.to_pylist(), strict=True):
            try:
                if record["value"] is None:
                    found |= {row: Failure(record["error"])} if record["error"] else {}
                elif builder.return_type in ("row-wise", "batch"):
                    found[row] = shape.split(tagged.decode(record["value"].encode()))[place]
                else:
                    whole = whole or _whole_column(store, instance, record["value"].encode(), place)
                    found[row] = whole.failed.get(row) or shape.dtypes[place].fit(whole.value(row))
            except UnstorableError as error:
                found[row] = Failure(str(error))
            except FileNotFoundError:
                break
    return found


def _whole_column(store: Store, instance: Instance, record: bytes, place: int) -> Column:
    """A whole call's column, in the instance's order. Raises `FileNotFoundError` if it is gone."""
    executed, rows = as_executed(store, instance, np.arange(instance.info.rows))
    if executed.info.by_hand:
        raise FileNotFoundError(executed.info.origin)
    info = WholeResult.decode(record).columns[place]
    return StoredColumn(info, store.layout.objects.joinpath).take(rows)


def without_verdicts(objects: Objects, previous: Instance, name: str) -> StoredColumn:
    """A column as it was given, for an instance that keeps its rows and then checks the verdicts anew."""
    if (column := previous.lend(objects, name)) is None:
        raise previous.damage()
    stored = column.marks.all()
    marks = {row: each for row, each in stored.items() if isinstance(each, Mark) and each.kind.is_verdict}
    if not marks:
        return column
    held = {row: mark.note for row, mark in marks.items() if mark.state == "corrected"}
    found = find_corrections(previous.layout, previous.table, list(held.values()))
    cells: dict[int, Any] = {}
    facts: dict[int, Fact | None] = dict.fromkeys(marks)
    for row, correction in ((row, found[note]) for row, note in held.items()):
        value = tagged.decode(correction.replaced.encode())
        if type(value) is not Artifact or objects.adopt(value.checksum):
            cells[row], facts[row] = value, Failure(correction.failure) if correction.failure else None
    return patched(objects, column, cells, facts)


def answered_in(
    cache: InstanceCache, instance: Instance, column: str, rows: Rows
) -> Iterator[tuple[Instance, Rows]]:
    """The instances whose builders gave these cells, each with the rows there.

    A confirmed or kept cell outlasts its prompt and model. It is left out if its instance was deleted.
    """
    marks = instance.stored(column).marks.at(rows)
    older = {at: mark for at, mark in marks.items() if isinstance(mark, Mark) and mark.kind.is_older}
    verdicts = [mark.note for mark in older.values() if mark.kind.is_verdict]
    found, places = find_corrections(instance.layout, instance.table, verdicts), defaultdict(list)
    for at, mark in older.items():
        places[found[mark.note].instance_id if mark.kind.is_verdict else mark.note].append(at)
    yield instance, np.delete(rows, list(older))
    for name, some in places.items():
        then = cache.instance(name)
        if then is None or then.archived or column not in then.info.columns:
            own = instance.info.maker(column)
            is_own_call = not older[some[0]].kind.is_verdict
            if is_own_call or (then and own and any(each.pool == own.pool for each in then.info.builders)):
                yield instance, rows[some]
        else:
            there = rows_with_keys(cache.source(then), key_texts(cache.source(instance), rows[some]))
            yield from answered_in(cache, then, column, there[there >= 0])
