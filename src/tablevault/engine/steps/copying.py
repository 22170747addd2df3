"""Copy cells in bulk. They keep their types, and no call is made or recorded."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.builders.references.compound import Same
from tablevault.builders.references.resolved import CallPlace, Cells, Selection
from tablevault.builders.references.source import Source
from tablevault.builders.types import CopyBuilder
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.run import BuilderRun, Demand, Run
from tablevault.engine.steps.arguments import Arguments
from tablevault.engine.steps.ask import fail_cells
from tablevault.errors import ArtifactError
from tablevault.provenance.flows import COPY
from tablevault.provenance.sources import instance_of
from tablevault.provenance.verdicts import Verdicts
from tablevault.store.building import Made
from tablevault.store.calls import Origins
from tablevault.store.columns import StoredColumn
from tablevault.store.marks import with_marks
from tablevault.store.objects import Objects
from tablevault.values import digests
from tablevault.values.column import Column, failures_at, positions
from tablevault.values.plain import Failure


def copy_cells(run: BuilderRun, verdicts: Verdicts) -> Made | None:
    """None unless the builder copies just one cell for each row. Any other goes through calls."""
    builder, own = run.builder, run.instance.source()
    is_plain = len(builder.columns) == 1 and not (builder.spec.dtypes or builder.when or run.instance.carried)
    if not isinstance(builder.spec, CopyBuilder) or not is_plain or run.step.reads_own_rows:
        return None
    arguments = Arguments(run.builder, run.resolver(run.step, own), positions(run.info.rows))
    if not isinstance(cells := arguments.resolved["value"], Cells):
        return None
    corrected = verdicts.fully_corrected_rows(builder.columns)
    failed = {row: why for row, why in arguments.problems.items() if row not in corrected}
    column = _copy(run, builder.columns[0], cells, failed)
    lost = {row: why for row, why in failed.items() if not why.is_pending}
    run.progress.demands[builder.name] = Demand(skipped=len(lost), cost=0.0)
    if run.mode.is_execution:
        fail_cells(run, lost)
    return Made({builder.columns[0]: column}, Origins.none(run.info.rows), run.edges(arguments.uses))


def _copy(run: Run, name: str, cells: Cells, failed: dict[int, Failure]) -> Column | StoredColumn:
    source = cells.source.finished(cells.names[0])
    is_all = not failed and np.array_equal(cells.rows, positions(len(source)))
    if is_all and (shared := _shared(run, cells.source, cells.names[0])):
        return shared
    if cells.has_paths or not len(cells.rows):
        hold_artifacts(run.workspace.objects, column := cells.column(CallPlace()).but(failed=failed))
        return column

    def slices() -> Iterator[Column]:
        start = 0
        for rows in source.batches(cells.rows):
            yield source.take(rows).but(failed=failures_at(failed, start + positions(len(rows))))
            start += len(rows)

    return run.instance.put(name, slices())


def _shared(run: Run, source: Source, name: str) -> StoredColumn | None:
    """A long column of another instance, in the very same files, with no marks."""
    instance, objects = instance_of(source), run.workspace.objects
    info = instance and instance.column_info(name)
    if not instance or not info or info.failed or not (info.parts or source.length > digests.BLOCK):
        return None
    info = with_marks(objects, info, {}).but(builder=None, folder="", former_names=())
    return run.workspace.column(info) if instance.link_into(objects, instance.info.part([name])) else None


def row_copier(run: BuilderRun, dispatcher: Dispatcher) -> Callable[[], dict[str, Any]] | None:
    """For the built-in function that copies a table's rows: one that gives the same, and shares long columns.

    That holds for the types that pandas gives back as they are. Other columns still go through it.
    """
    code, resolved = run.builder.code, dispatcher.arguments.resolved
    selection = given.one if isinstance(given := resolved.get("df"), Same) else None
    is_copy = code and code.info.built_in and code.info.function == COPY and len(resolved) == 1
    if not is_copy or not run.builder.is_index or not isinstance(selection, Selection):
        return None
    source, rows = selection.source, selection.matches.rows(0)
    if len(rows) != source.length or any(source.stored(name).failed for name in selection.names):
        return None
    blanks = {name: source.stored(name).sliced(0, 0) for name in selection.names}
    shared = {name: _shared(run, source, name) for name, blank in blanks.items() if _survives_pandas(blank)}
    if not any(shared.values()):
        return None
    place = dispatcher.delivery()
    return lambda: {name: shared.get(name) or selection.series(name, rows, place) for name in blanks}


def _survives_pandas(blank: Column) -> bool:
    is_simple = blank.encoding == "plain" and blank.array.type in (pa.large_string(), pa.int64(), pa.bool_())
    return not blank.pandas and (is_simple or blank.encoding in ("vector", "artifact"))


def hold_artifacts(objects: Objects, column: Column) -> None:
    """Take hold of the files of cells that come from another instance."""
    for name, checksum in column.artifacts.items():
        if not objects.adopt(checksum, column.artifact(name).path, quick=True):
            raise ArtifactError(f"the artifact {name} is missing or damaged; verify() lists the damage")
