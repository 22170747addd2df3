"""Run a builder that makes all its rows in one call: a dataframe, or a generator."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from tablevault.builders.attempt import Fault
from tablevault.builders.builder import Builder
from tablevault.builders.context import CallError, Halted, current_call
from tablevault.builders.references.resolve import Resolver
from tablevault.engine import checkpoint
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.ingest.batches import slices_of
from tablevault.engine.plan import estimate_calls, expected_requests
from tablevault.engine.run import BuilderRun, Demand, Run
from tablevault.engine.steps.arguments import Arguments, KeyScope
from tablevault.engine.steps.copying import row_copier
from tablevault.engine.steps.ingesting import declared_dtypes, take_in
from tablevault.engine.steps.reuse import ReusableCalls
from tablevault.engine.steps.tabulate import Given, leave_out_forgotten, row_order, tabulate, with_dtypes
from tablevault.engine.turns import claim
from tablevault.errors import ArtifactError, FormatError
from tablevault.formats.incoming import Incoming
from tablevault.store.building import Made
from tablevault.store.calls import Keys, Origins, read_calls
from tablevault.store.columns import StoredColumn
from tablevault.store.notes import Note, NoteKind
from tablevault.store.parts import column_objects, own_files
from tablevault.store.records import ColumnInfo, Edge, Tally, Watched, WholeResult
from tablevault.values import tagged
from tablevault.values.column import Column, positions
from tablevault.values.convert import is_table
from tablevault.values.plain import IMMUTABLE, NOT_MADE, Artifact, UnstorableError, plain
from tablevault.values.records import Record
from tablevault.values.slices import Unread, has_type_of
from tablevault.values.text import shorten


class _Answer(Record, frozen=True):
    result: WholeResult
    origin: tuple[str, int] | None
    calls: ReusableCalls | Dispatcher
    """Where the call was found, or what made it."""
    counts: Tally = Tally()


def run_whole(run: BuilderRun, resolver: Resolver) -> Made:
    """Columns for the run's rows; for the index builder, the rows themselves."""
    builder, pools = run.builder, run.records.pools(run.step, run.steps)
    arguments = Arguments(builder, resolver, positions(1))
    arguments.apply_when(arguments.rows)
    problem = arguments.problems.get(0)
    # Its inputs are not hashed where no other operation could reuse the call.
    hashed = [arguments.keys(KeyScope(pool)) for pool in pools if builder.cache != "never"]
    keys = np.vstack(hashed) if hashed else np.zeros((1, 16), np.uint8)
    with closing(Dispatcher(run.caller, run.step, 1, None)) as dispatcher:
        dispatcher.use(arguments)
        if problem and (builder.is_index or not (problem.is_inherited or run.mode.dry)):
            dispatcher.fail([0], Fault(problem.cause))
        answer = None if problem else _look_up(run, keys)
        counts = answer.counts if answer else Tally(failed=1 if problem else 0)
        run.progress.follow(partial(_tally, counts, dispatcher))
        if run.mode.dry and not builder.is_index:
            _estimate(run, arguments, answer)
        elif run.mode.dry and not (answer or problem) and expected_requests(run):
            _estimate(run, arguments, None)  # it says what it would pay, so a plan goes without its rows
            run.progress.rows_bound = "at least"
        elif not (answer or problem):
            answer = _call(run, dispatcher, keys[0].tobytes())
        dispatcher.seal()
        dispatcher.warn_if_cap_was_escaped(run)
    if answer:
        return _made(run, answer, run.edges(arguments.uses, answer.calls.edges.values()))
    run.control.raise_if_halted()
    count, failure = run.info.rows, problem or dispatcher.faults.get(0, NOT_MADE)
    blank = Column.of([None] * count).but(failed=dict.fromkeys(range(count), failure))
    edges = run.edges(arguments.uses, dispatcher.edges.values())
    return Made(dict.fromkeys(builder.columns, blank), _all_from(dispatcher.origin(0), count), edges)


def _look_up(run: BuilderRun, keys: Keys) -> _Answer | None:
    """`keys` has the call's key, and then those under which it may have been recorded before."""
    while True:
        pool_size = run.records.pool_size(run.pool)
        records = run.records.reusable(run.builder, run.records.pools(run.step, run.steps))
        origins = records.origins_at(records.find(keys).max(keepdims=True))
        if origins.at(0) and _fits(run, result := WholeResult.decode(records.value(origins))):
            counts = Tally(computed=1) if records.count_own(origins) else Tally(reused=1)
            return _Answer(result, origins.at(0), records, counts)
        if claim(run, keys[:1], pool_size):
            return None


def _fits(run: BuilderRun, result: WholeResult) -> bool:
    """Whether a recorded result suits today's column names and rows, and still has its files."""
    builder, names = run.builder, [each.name for each in result.columns]
    if not result.unnamed and run.step.past.columns and names != builder.columns:
        return False
    if not builder.is_index and (result.rows != run.info.rows or (result.keys and result.keys != _keys(run))):
        return False
    if builder.cache != "never":
        return True
    objects = run.workspace.objects
    with suppress(FormatError, FileNotFoundError):
        return all(all(map(objects.is_there, column_objects(info, objects.find))) for info in result.columns)
    return False


def _call(run: BuilderRun, dispatcher: Dispatcher, key: bytes) -> _Answer | None:
    copy = row_copier(run, dispatcher)
    function = copy or dispatcher.function
    dispatcher.function = lambda **arguments: _store(run, dispatcher, function(**arguments)).to_dict()
    result = dispatcher.call_one(0, key, {} if copy else None)
    return _Answer(WholeResult.decode(result), dispatcher.origin(0), dispatcher) if result else None


def _tally(counts: Tally, dispatcher: Dispatcher) -> Tally:
    now = dispatcher.tally().but(builder=dispatcher.builder.name)
    if dispatcher.builder.is_index:
        return now.but(computed=0)
    failed = counts.failed or len(dispatcher.faults)
    return now.but(computed=counts.computed + now.computed, reused=counts.reused, failed=failed, total=1)


def _estimate(run: BuilderRun, arguments: Arguments, answer: _Answer | None) -> None:
    if answer:
        demand = Demand(reuse=1)
    elif arguments.problems.get(0, NOT_MADE).is_pending:
        demand = Demand(make=1, waiting=len(arguments.problems))
    else:
        demand = Demand(skipped=1)
    ready = positions(demand.make - demand.waiting)
    run.progress.demands[run.builder.name] = estimate_calls(run, arguments, ready, demand)


def _all_from(origin: tuple[str, int] | None, count: int) -> Origins:
    origins = Origins.none(count)
    if origin:
        origins.point(positions(count), *origin)
    return origins


def _made(run: BuilderRun, answer: _Answer, edges: list[Edge]) -> Made:
    builder, result = run.builder, answer.result
    names = builder.columns if result.unnamed else [info.name for info in result.columns]
    stored = {name: run.workspace.column(info) for name, info in zip(names, result.columns, strict=True)}
    try:
        stored |= _in_declared_types(run, stored)
    except UnstorableError as error:
        raise builder.file.error(str(error), "dtypes") from None
    if builder.code and builder.code.reads_files and answer.origin:
        run.instance.update(sources=_watched(run, *answer.origin), arrivals=result.arrivals or msgspec.UNSET)
    for text in result.notes:
        run.instance.note(Note(NoteKind.RUN, text))
    origins = _all_from(answer.origin, result.rows)
    return Made(dict(stored), origins, edges, repeatable=answer.calls.repeatable, is_whole=True)


def _new_key(builder: Builder, columns: Mapping[str, Any]) -> dict[str, Any] | None:
    """Of the columns that an index builder has made."""
    names = builder.spec.primary_key if set(builder.spec.primary_key) <= columns.keys() else []
    return {name: columns[name] for name in names} if builder.is_index else None


def _in_declared_types(run: BuilderRun, columns: Mapping[str, StoredColumn]) -> dict[str, StoredColumn]:
    """The columns that `dtypes` changes."""
    dtypes, changed = declared_dtypes(run, columns), {}
    for name, blank in with_dtypes({name: each.blank for name, each in columns.items()}, dtypes).items():
        column = columns[name]
        if not has_type_of(blank, column.blank) or blank.pandas != column.blank.pandas:
            cells = column.slices() if len(column) else [column.blank]
            typed = (with_dtypes({name: each}, {name: dtypes[name]})[name] for each in cells)
            changed[name] = run.instance.put(name, typed, _new_key(run.builder, columns), len(column))
    return changed


def _keys(run: Run) -> tuple[str, ...]:
    """A result that was matched by key fits only these keys, in this order."""
    return tuple(run.instance.stored(name).whole_digest for name in run.info.primary_key)


def _watched(run: BuilderRun, segment: str, number: int) -> tuple[Watched, ...]:
    detail = read_calls(run.workspace.segment_path(segment), np.array([number]), ["detail"])["detail"][0]
    if (found := tagged.decode((detail.as_py() or "{}").encode()).get("watched")) is None:
        return ()  # it read a bucket
    watched, layout = msgspec.convert(found, Watched), run.caller.layout
    return (watched.but(builder=run.builder.name, path=layout.stored_path(layout.unscrub(watched.path))),)


def _store(run: BuilderRun, dispatcher: Dispatcher, result: Any) -> WholeResult:
    """Within the call: store the columns that the function gave. Only their description is recorded."""
    if isinstance(result, Incoming):
        with result.cleanup, _own_faults(run):
            return take_in(run, result)
    builder, folder = run.builder, current_call("a builder").folder
    if builder.return_type == "generator":
        result = _streamed(run, dispatcher, result, folder)
    if isinstance(result, Iterator):
        result = list(result)
    with _own_faults(run):
        columns, by_key = dict(tabulate(result, builder.columns)), False
        if builder.is_index:
            leave_out_forgotten(run, columns)
        rows = len(next(iter(columns.values()), ()))
        if not builder.is_index:
            if rows != run.info.rows:
                raise UnstorableError(f"it gave {rows:,} results for the table's {run.info.rows:,} rows")
            key = {name: run.instance.stored(name).whole() for name in run.info.primary_key}
            order, by_key = row_order(result, key, rows)
            if order is not None:
                columns = {name: column.whole().take(order) for name, column in columns.items()}
        for name, column in columns.items():
            if isinstance(column, Column) and (name in builder.artifact_columns or dispatcher.has_paths):
                columns[name] = _with_artifacts(dispatcher, name, column, folder)
        infos = _put(run, columns, rows)
    # The record of a call that no other operation can reuse need not keep its files in the vault.
    find = run.workspace.objects.find
    files = (own_files(info) if builder.cache == "never" else column_objects(info, find) for info in infos)
    kept = tuple(chain.from_iterable(files))
    keys = _keys(run) if by_key else None
    return WholeResult(rows=rows, columns=tuple(infos), objects=kept, keys=keys, unnamed=_is_unnamed(result))


def _put(run: BuilderRun, columns: dict[str, Given], rows: int) -> list[ColumnInfo]:
    """Raises `ArgumentError` if a file that is read only now turns out to be damaged."""
    for name, each in columns.items():
        if isinstance(each, Unread) and name in run.builder.spec.primary_key:
            columns[name] = each.whole()
    key, infos = _new_key(run.builder, columns), []
    for name, each in columns.items():
        if not isinstance(each, StoredColumn):
            each = run.instance.put(name, slices_of(each), key, rows)
        infos.append(each.info.but(name=name))
    return infos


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


def _with_artifacts(dispatcher: Dispatcher, name: str, column: Column, folder: str) -> Column:
    declared = name in dispatcher.builder.artifact_columns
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
    return (Column.of_artifacts(values) if declared else Column.of(values)).but(failed=column.failed)


def _streamed(run: BuilderRun, dispatcher: Dispatcher, rows: Any, folder: str) -> Iterator[Any]:
    """A generator's rows, each shown to the author as it comes. It is given up when the run halts."""
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes | dict):
        message = f"with return_type generator it must yield rows, but it gave {shorten(rows)}"
        raise CallError(message, "fail_row")
    checkpoint.start_stream(run)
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
