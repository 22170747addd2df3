"""Run a builder that makes all its rows in one call: a dataframe, or a generator."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from tablevault.builders.context import CallError, Halted, current_call
from tablevault.engine import checkpoint
from tablevault.engine.calls.attempt import Fault
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.calls.recorder import Recorder
from tablevault.engine.control import HaltedRun
from tablevault.engine.prepare import Step
from tablevault.engine.run import NOT_MADE, Demand, Made, Run, stored_path
from tablevault.engine.steps.arguments import Arguments
from tablevault.engine.steps.estimate import estimate_calls
from tablevault.engine.steps.tabulate import row_order, tabulate, with_dtypes
from tablevault.errors import ArtifactError
from tablevault.references.resolve import INHERITED, Resolver
from tablevault.store.calls import Origins, read_calls
from tablevault.store.columns import Marked, column_objects, put_column
from tablevault.store.records import ColumnInfo, Tally, Watched
from tablevault.values import tagged
from tablevault.values.column import Column, positions
from tablevault.values.plain import Artifact, UnstorableError, plain
from tablevault.values.text import shorten


def run_whole(run: Run, step: Step, resolver: Resolver) -> Made:
    """Columns for the run's rows; for the index builder, the rows themselves."""
    builder = step.builder
    arguments = Arguments(step, resolver, positions(1))
    edges = [run.edge(builder, *use) for use in arguments.uses]
    # Its inputs are not hashed where no other operation could reuse the call.
    is_hashed = builder.cache != "never"
    key = arguments.keys(builder.pool(run.table.id), None).tobytes() if is_hashed else bytes(16)
    with closing(Dispatcher(run, step, 1, arguments.of, None)) as dispatcher:
        result, origin, repeatable = None, None, True
        counts = Tally(total=1, builder=builder.name)
        if problem := arguments.problems.get(0):
            failure = problem.message
            if builder.is_index or not (problem.inherited or run.dry):
                dispatcher.fail([0], Fault(failure))
            counts = counts.but(failed=1)
        else:
            failure, records = NOT_MADE, run.records(builder)
            if (place := records.find_one(key)) >= 0:
                found = tagged.decode(records.table["value"][place].as_py().encode())
                if builder.is_index or (found["rows"], found.get("keys", _keys(run))) == (
                    run.info.rows,
                    _keys(run),
                ):
                    result, origin, repeatable = found, records.origins.at(place), not records.used_the_vault
                    edges += [edge.but(builder=builder.name) for edge in records.edges.values()]
                    counts = counts.but(computed=1) if records.own[place] else counts.but(reused=1)

        def tally() -> Tally:
            now = dispatcher.tally()
            if builder.is_index:
                return now.but(computed=0, builder=builder.name)
            return counts.but(
                computed=counts.computed + now.computed,
                failed=counts.failed or len(dispatcher.faults),
                cost=now.cost,
                unpriced=now.unpriced,
            )

        run.current = tally
        if run.dry and not builder.is_index:
            make, waiting = result is None and failure.endswith(NOT_MADE), bool(problem)
            demand = Demand(
                int(make),
                int(result is not None),
                int(make and waiting),
                skipped=int(result is None and not make),
            )
            run.demands[builder.name] = estimate_calls(
                run, step, arguments, positions(int(make and not waiting)), demand
            )
        elif result is None and not problem:
            dispatcher.has_paths = arguments.has_paths
            dispatcher.function = _storing(run, step, dispatcher, dispatcher.function)
            dispatcher.work(iter([([0], [key], None)]), 1)
            if dispatcher.numbers[0] >= 0:
                origin = (dispatcher.journal.info.id, int(dispatcher.numbers[0]))
            result = dispatcher.last_result and tagged.decode(dispatcher.last_result)
            failure, repeatable = dispatcher.faults.get(0, NOT_MADE), dispatcher.repeatable
            edges += [edge.but(builder=builder.name) for edge in dispatcher.edges.values()]
        run.workspace.seal(dispatcher.journal)
    if run.control.reason and not result:
        raise HaltedRun

    count = result["rows"] if result else run.info.rows
    origins = (
        Origins([origin[0]], np.zeros(count, np.int64), np.full(count, origin[1]))
        if origin
        else Origins.none(count)
    )
    if not result:
        blank = Column.of([None] * count)
        failed = dict.fromkeys(range(count), failure)
        return Made({name: replace(blank, failed=failed) for name in builder.columns}, origins, edges)
    stored = {info.name: info for info in msgspec.convert(result["columns"], list[ColumnInfo])}
    columns = {name: run.workspace.read_column(info, placed=False).column for name, info in stored.items()}
    try:
        columns = with_dtypes(columns, builder.spec.dtypes)
    except UnstorableError as error:
        raise builder.file.error(str(error), "dtypes") from None
    made = Made(columns, origins, edges, repeatable=repeatable, stored=stored)
    if builder.code and builder.code.reads_files and origin:
        made.watched = _watched(run, origin).but(builder=builder.name)
    return made


def fail_cells(run: Run, step: Step, made: Made, row_key: Callable[[int], Any]) -> None:
    """Apply `on_error` to single cells of a whole result that could not be stored."""
    failed = {row: why for column in made.columns.values() for row, why in column.failed.items()}
    if not failed or not made.stored or run.dry:
        return
    run.finished = run.finished.but(failed=run.finished.failed + len(failed))
    if own := [row for row, why in failed.items() if not why.startswith(INHERITED)]:
        Recorder(run, step.builder, 0, row_key).fail([min(own)], Fault(failed[min(own)]))
    if run.control.reason:
        raise HaltedRun


def _keys(run: Run) -> list[str]:
    """A result that was matched by key fits only these keys, in this order."""
    return [run.info.columns[name].digest for name in run.info.primary_key]


def _watched(run: Run, origin: tuple[str, int]) -> Watched:
    detail = read_calls(run.workspace.segment_path(origin[0]), np.array([origin[1]]), ["detail"])["detail"][0]
    watched = msgspec.convert(tagged.decode(detail.as_py().encode())["watched"], Watched)
    return watched.but(
        path=stored_path(run.store, watched.path.replace("<vault>", str(run.store.layout.root)))
    )


def _storing(
    run: Run, step: Step, dispatcher: Dispatcher, function: Callable[..., Any]
) -> Callable[..., Any]:
    """The builder's function, made to store its columns and give a short description of them."""
    builder, objects = step.builder, run.workspace.objects
    before = run.previous.info.columns if run.previous else {}

    def call(**arguments: Any) -> dict[str, Any]:
        result = function(**arguments)
        folder = current_call("a builder").folder
        if builder.return_type == "generator":
            result = list(_streamed(run, step, dispatcher, result, folder))
        elif isinstance(result, Iterator):
            result = list(result)
        try:
            columns = tabulate(result, builder.columns)
            rows = len(next(iter(columns.values()))) if columns else 0
            if not builder.is_index and rows != run.info.rows:
                raise UnstorableError(f"it gave {rows:,} results for the table's {run.info.rows:,} rows")
            key = {} if builder.is_index else {name: run.own_column(name) for name in run.info.primary_key}
            order, by_key = (None, False) if builder.is_index else row_order(result, key, rows)
            if order is not None:
                columns = {name: column.take(order) for name, column in columns.items()}
            for name, column in columns.items():
                if name in builder.artifact_columns or dispatcher.has_paths:
                    columns[name] = _with_artifacts(
                        dispatcher, name, column, folder, name in builder.artifact_columns
                    )
        except (UnstorableError, ArtifactError) as error:
            raise CallError(str(error), "fail_row") from (error if isinstance(error, ArtifactError) else None)
        try:
            infos = [
                put_column(objects, name, Marked(column), before.get(name))
                for name, column in columns.items()
            ]
        except OSError as error:  # the vault's disk is at fault, and not the function
            run.control.halt("interrupt", error)
            raise Halted from None
        kept = [checksum for info in infos for checksum in column_objects(info, objects.path)]
        described = {"rows": rows, "columns": [info.to_dict() for info in infos], "objects": kept}
        return {**described, "keys": _keys(run)} if by_key else described

    return call


def _with_artifacts(dispatcher: Dispatcher, name: str, column: Column, folder: str, declared: bool) -> Column:
    if not declared and "string" not in column.type_name and column.encoding != "json":
        return column
    values = column.values()
    for row, value in enumerate(values):
        try:
            values[row] = dispatcher.files.take(value, folder, declared=declared)
        except ArtifactError as error:
            raise ArtifactError(f'column "{name}", row {row}: {error}') from None
    if not declared and not any(type(value) is Artifact for value in values):
        return column
    return replace(Column.of_artifacts(values) if declared else Column.of(values), failed=column.failed)


def _streamed(run: Run, step: Step, dispatcher: Dispatcher, rows: Any, folder: str) -> Iterator[Any]:
    """A generator's rows, each shown to the author as it comes. It is given up when the run halts."""
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes | dict):
        raise CallError(
            f"with return_type generator it must yield rows, but it gave {shorten(rows)}", "fail_row"
        )
    checkpoint.start_stream(run, step.builder)
    shape = dispatcher.shape
    for number, row in enumerate(rows):
        row = row[0] if type(row) is tuple and len(row) == len(shape.columns) == 1 else row
        with suppress(UnstorableError, ArtifactError):  # reported with the other rows, at the end
            # Copied now, since a generator may change or overwrite what it has yielded.
            row, _ = dispatcher.files.take_all(tagged.decode(tagged.encode(plain(row))), shape, folder)
            checkpoint.stream_row(run, number, shape.split(row), None)
        yield row
        if run.control.reason:
            raise Halted
