"""Run a builder that makes all its rows in one call: a dataframe, or a generator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from tablevault.builders.builder import Builder
from tablevault.builders.context import CallError, Halted, current_call
from tablevault.builders.references.resolve import Resolver
from tablevault.engine import checkpoint
from tablevault.engine.calls.attempt import Fault
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.control import HaltedRun
from tablevault.engine.plan import estimate_calls
from tablevault.engine.prepare import Step
from tablevault.engine.progress import Demand
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments
from tablevault.engine.steps.cautions import fail_first, report_uncovered
from tablevault.engine.steps.copying import row_copier
from tablevault.engine.steps.ingesting import take_in
from tablevault.engine.steps.tabulate import (
    Given,
    left_out,
    row_order,
    rows_to_leave_out,
    tabulate,
    with_dtypes,
)
from tablevault.engine.turns import Turn
from tablevault.errors import ArtifactError, FormatError
from tablevault.formats.incoming import Incoming
from tablevault.store.building import Made
from tablevault.store.calls import read_calls
from tablevault.store.columns import StoredColumn
from tablevault.store.notes import Note, NoteKind
from tablevault.store.objects import Objects
from tablevault.store.origins import Origins
from tablevault.store.parts import column_objects, own_files
from tablevault.store.records import ColumnInfo, Edge, Tally, Watched, WholeResult
from tablevault.values import tagged
from tablevault.values.column import Column, positions
from tablevault.values.convert import is_table
from tablevault.values.plain import IMMUTABLE, NOT_MADE, Artifact, Failure, UnstorableError, plain
from tablevault.values.slices import Unread, has_type_of
from tablevault.values.text import shorten


@dataclass
class _Outcome:
    """What came of the one call: reused, made, or neither."""

    result: WholeResult | None = None
    origin: tuple[str, int] | None = None
    failure: Failure = NOT_MADE
    """Why there is no result."""
    repeatable: bool = True
    edges: list[Edge] = field(default_factory=list)
    counts: Tally = field(default_factory=Tally)


def run_whole(run: Run, step: Step, resolver: Resolver) -> Made:
    """Columns for the run's rows; for the index builder, the rows themselves."""
    builder = step.builder
    arguments = Arguments(step, resolver, positions(1))
    arguments.apply_when(arguments.rows)
    edges = [run.edge(builder, *use) for use in arguments.uses]
    # Its inputs are not hashed where no other operation could reuse the call.
    is_hashed = builder.cache != "never"
    pools = run.caller.records.pools(step, run.steps)
    keys = [arguments.keys(pool).tobytes() for pool in pools] if is_hashed else [bytes(16)]
    with closing(Dispatcher(run.caller, step, 1, arguments.of, None)) as dispatcher:
        if problem := arguments.problems.get(0):
            outcome = _Outcome(failure=problem, counts=Tally(failed=1))
            if builder.is_index or not (problem.is_inherited or run.mode.dry):
                dispatcher.fail([0], Fault(problem.cause))
        else:
            outcome = _look_up(run, step, keys)
        run.progress.follow(partial(_tally, step, outcome.counts, dispatcher))
        if run.mode.dry and not builder.is_index:
            _estimate(run, step, arguments, outcome)
        elif outcome.result is None and not problem:
            outcome = _call(run, step, dispatcher, arguments, keys[0])
        run.workspace.seal(dispatcher.journal)
        report_uncovered(run, dispatcher)
    if run.control.reason and not outcome.result:
        raise HaltedRun
    return _made(run, step, outcome, [*edges, *(edge.but(builder=builder.name) for edge in outcome.edges)])


def _look_up(run: Run, step: Step, keys: list[bytes]) -> _Outcome:
    """`keys` has the call's key, and then those under which it may have been recorded before."""
    while True:
        turn = Turn(run, step)
        outcome = _recorded(run, step, keys)
        if outcome.result or turn.take(np.frombuffer(keys[0], np.uint8).reshape(1, -1)):
            return outcome


def _recorded(run: Run, step: Step, keys: list[bytes]) -> _Outcome:
    records = run.caller.records.reusable(step.builder, run.caller.records.pools(step, run.steps))
    places = records.find(np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1))
    if (origins := records.origins_at(places.max(keepdims=True))).at(0) is None:
        return _Outcome()
    found = WholeResult.decode(records.value(origins))
    if (
        not found.unnamed
        and step.past.columns
        and [each.name for each in found.columns] != step.builder.columns
    ):
        return _Outcome()
    if not step.builder.is_index and (
        found.rows != run.info.rows or (found.keys and found.keys != _keys(run))
    ):
        return _Outcome()
    if step.builder.cache == "never" and not _is_whole(run.workspace.objects, found):
        return _Outcome()
    return _Outcome(
        found,
        origins.at(0),
        repeatable=not records.used_the_vault,
        edges=list(records.edges.values()),
        counts=Tally(computed=1) if records.count_own(origins) else Tally(reused=1),
    )


def _call(run: Run, step: Step, dispatcher: Dispatcher, arguments: Arguments, key: bytes) -> _Outcome:
    dispatcher.has_paths = arguments.has_paths
    copy = row_copier(run, step, arguments, dispatcher)
    dispatcher.function = _storing(run, step, dispatcher, copy or dispatcher.function)
    dispatcher.work(iter([([0], [key], {} if copy else None)]), 1)
    return _Outcome(
        WholeResult.decode(dispatcher.last_result) if dispatcher.last_result else None,
        dispatcher.origin(0),
        dispatcher.faults.get(0, NOT_MADE),
        dispatcher.repeatable,
        list(dispatcher.edges.values()),
    )


def _tally(step: Step, counts: Tally, dispatcher: Dispatcher) -> Tally:
    now = dispatcher.tally().but(builder=step.builder.name)
    if step.builder.is_index:
        return now.but(computed=0)
    failed = counts.failed or len(dispatcher.faults)
    return now.but(computed=counts.computed + now.computed, reused=counts.reused, failed=failed, total=1)


def _estimate(run: Run, step: Step, arguments: Arguments, outcome: _Outcome) -> None:
    if outcome.result:
        demand = Demand(reuse=1)
    elif outcome.failure.is_pending:
        demand = Demand(make=1, waiting=len(arguments.problems))
    else:
        demand = Demand(skipped=1)
    ready = positions(demand.make - demand.waiting)
    run.progress.demands[step.builder.name] = estimate_calls(run, step, arguments, ready, demand)


def _made(run: Run, step: Step, outcome: _Outcome, edges: list[Edge]) -> Made:
    builder, result, origin = step.builder, outcome.result, outcome.origin
    count = result.rows if result else run.info.rows
    origins = Origins.none(count)
    if origin:
        origins.point(positions(count), *origin)
    if not result:
        blank = replace(Column.of([None] * count), failed=dict.fromkeys(range(count), outcome.failure))
        return Made(dict.fromkeys(builder.columns, blank), origins, edges)
    names = builder.columns if result.unnamed else [info.name for info in result.columns]
    stored = {name: run.workspace.column(info) for name, info in zip(names, result.columns, strict=True)}
    try:
        stored |= _in_declared_types(run, builder, stored)
    except UnstorableError as error:
        raise builder.file.error(str(error), "dtypes") from None
    made = Made(dict(stored), origins, edges, repeatable=outcome.repeatable, is_whole=True)
    if builder.code and builder.code.reads_files and origin:
        watched = _watched(run, builder, origin)
        run.instance.update(sources=(watched,) if watched else (), arrivals=result.arrivals or msgspec.UNSET)
    for text in result.notes:
        run.instance.note(Note(NoteKind.RUN, text))
    return made


def _is_whole(objects: Objects, result: WholeResult) -> bool:
    with suppress(FormatError, FileNotFoundError):
        return all(
            objects.is_there(each) for info in result.columns for each in column_objects(info, objects.find)
        )
    return False


def _new_key(builder: Builder, columns: Mapping[str, Any]) -> dict[str, Any] | None:
    """Of the columns that an index builder has made."""
    names = builder.spec.primary_key if set(builder.spec.primary_key) <= columns.keys() else []
    return {name: columns[name] for name in names} if builder.is_index else None


def _stored(run: Run, builder: Builder, given: Mapping[str, Given], rows: int) -> list[ColumnInfo]:
    """Raises `ArgumentError` if a file that is read only now turns out to be damaged."""
    is_held = set(builder.spec.primary_key).__contains__
    columns = {
        n: each.whole() if isinstance(each, Unread) and is_held(n) else each for n, each in given.items()
    }
    key, infos = _new_key(builder, columns), []
    for name, each in columns.items():
        if not isinstance(each, StoredColumn):
            each = run.instance.put(name, each.read() if isinstance(each, Unread) else [each], key, rows)
        infos.append(each.info.but(name=name))
    return infos


def _in_declared_types(
    run: Run, builder: Builder, columns: Mapping[str, StoredColumn]
) -> dict[str, StoredColumn]:
    """The columns that `dtypes` changes."""
    dtypes, changed = builder.spec.dtypes, {}
    for name, blank in with_dtypes({name: each.blank for name, each in columns.items()}, dtypes).items():
        column = columns[name]
        if not has_type_of(blank, column.blank) or blank.pandas != column.blank.pandas:
            cells = column.slices() if len(column) else [column.blank]
            typed = (with_dtypes({name: each}, {name: dtypes[name]})[name] for each in cells)
            changed[name] = run.instance.put(name, typed, _new_key(builder, columns), len(column))
    return changed


def fail_cells(run: Run, step: Step, columns: Sequence[str]) -> None:
    """Apply `on_error` to single cells of a whole result that could not be stored."""
    failed = {row: why for name in columns for row, why in run.instance.stored(name).failed.items()}
    run.progress.add(Tally(failed=len(failed)))
    fail_first(run, step.builder, failed)


def _keys(run: Run) -> tuple[str, ...]:
    """A result that was matched by key fits only these keys, in this order."""
    return tuple(run.instance.stored(name).whole_digest for name in run.info.primary_key)


def _watched(run: Run, builder: Builder, origin: tuple[str, int]) -> Watched | None:
    detail = read_calls(run.workspace.segment_path(origin[0]), np.array([origin[1]]), ["detail"])["detail"][0]
    if (found := tagged.decode((detail.as_py() or "{}").encode()).get("watched")) is None:
        return None  # it read a bucket
    watched = msgspec.convert(found, Watched).but(builder=builder.name)
    return watched.but(path=run.caller.layout.stored_path(run.caller.layout.unscrub(watched.path)))


def _storing(
    run: Run, step: Step, dispatcher: Dispatcher, function: Callable[..., Any]
) -> Callable[..., Any]:
    """The builder's function, made to store its columns and give a short description of them."""
    builder, objects = step.builder, run.workspace.objects

    def call(**arguments: Any) -> dict[str, Any]:
        result = function(**arguments)
        if isinstance(result, Incoming):
            with result.cleanup, _own_faults(run):
                return take_in(run, builder, result).to_dict()
        folder = current_call("a builder").folder
        if builder.return_type == "generator":
            result = list(_streamed(run, step, dispatcher, result, folder))
        elif isinstance(result, Iterator):
            result = list(result)
        with _own_faults(run):
            columns = dict(tabulate(result, builder.columns))
            if builder.is_index and len(gone := rows_to_leave_out(run, columns, builder.spec.primary_key)):
                columns = {name: left_out(cells, gone) for name, cells in columns.items()}
            rows = len(next(iter(columns.values()))) if columns else 0
            if not builder.is_index and rows != run.info.rows:
                raise UnstorableError(f"it gave {rows:,} results for the table's {run.info.rows:,} rows")
            key = (
                {}
                if builder.is_index
                else {name: run.instance.stored(name).whole() for name in run.info.primary_key}
            )
            order, by_key = (None, False) if builder.is_index else row_order(result, key, rows)
            if order is not None:
                columns = {name: column.whole().take(order) for name, column in columns.items()}
            for name, column in columns.items():
                if isinstance(column, Column) and (name in builder.artifact_columns or dispatcher.has_paths):
                    columns[name] = _with_artifacts(
                        dispatcher, name, column, folder, name in builder.artifact_columns
                    )
            infos = _stored(run, builder, columns, rows)
        # The record of a call that no other operation can reuse need not keep its files in the vault.
        kept = [
            checksum
            for info in infos
            for checksum in (
                own_files(info) if builder.cache == "never" else column_objects(info, objects.find)
            )
        ]
        keys = _keys(run) if by_key else None
        return WholeResult(
            rows=rows, columns=tuple(infos), objects=tuple(kept), keys=keys, unnamed=_is_unnamed(result)
        ).to_dict()

    return call


@contextmanager
def _own_faults(run: Run) -> Iterator[None]:
    """While a result is stored: a second try would not help, and a full disk is no fault of the call."""
    try:
        yield
    except (UnstorableError, ArtifactError) as error:
        raise CallError(str(error), "fail_row") from error
    except OSError as error:
        run.control.halt("interrupt", error)
        raise Halted from None


def _is_unnamed(result: Any) -> bool:
    if is_table(result) or isinstance(result, Mapping):
        return False
    is_flat = getattr(result, "dtype", object) not in (object, None) and not isinstance(result, list | tuple)
    return is_flat or all(type(row) in IMMUTABLE or type(row) in (list, tuple) for row in result)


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
