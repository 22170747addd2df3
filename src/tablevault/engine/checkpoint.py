"""Let another process see how far a run has come, without running any of its code.

A run saves the instance so far before each builder. For the builder that is running it saves either
the rows' keys, to be matched with the journal, or each row as it is made.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.builders.builder import Builder
from tablevault.engine.corrections import AppliedCorrections
from tablevault.engine.instance import Made
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.engine.steps.reuse import Keys, index_in, key_array
from tablevault.engine.steps.shape import Shape
from tablevault.store import calls
from tablevault.store.marks import Mark
from tablevault.store.origins import Origins, put_origins, read_origins
from tablevault.store.records import SELF, BuilderInfo, Edge, OwnCode
from tablevault.store.store import Store
from tablevault.store.unfinished import (
    CHECKPOINT_FILE,
    STREAM_FILE,
    Advance,
    Checkpoint,
    RunningBuilder,
    keys_file,
)
from tablevault.store.workspace import Workspace
from tablevault.values import tagged
from tablevault.values.column import Rows, positions
from tablevault.values.hashing import KEY_BYTES
from tablevault.values.plain import NOT_MADE, Failure, UnstorableError

_GROWING = ("schema", "builders", "lineage")
_NOT_MADE = "not made"
"""Stands for the digest of one of the instance's own columns, which `load` puts in."""


def builder_info(run: Run, step: Step) -> BuilderInfo:
    builder = step.builder
    return BuilderInfo(
        name=builder.name,
        type=builder.spec.builder_type,
        columns=tuple(builder.columns),
        index=builder.is_index,
        return_type=builder.return_type,
        cache=builder.cache,
        code=builder.code.info if builder.code else None,
        settings=builder.settings(),
        inputs={each.field: each.place[0] in builder.spec.text_fields for each in builder.row_inputs},
        keywords={word: step.keywords[word] for word in sorted(builder.keywords) if word in step.keywords},
        pool=builder.pool(run.table.id),
        former_columns=step.past.columns,
        own_code=OwnCode(own.digest, own.folders) if (own := builder.own_packages) else None,
    )


def modules_used(run: Run) -> tuple[str, ...]:
    return tuple(
        sorted({name for step in run.steps if step.builder.code for name in step.builder.code.modules})
    )


def start(run: Run) -> None:
    """Save the instance so far, and all that is known of the builders that have not finished."""
    if run.mode.dry:
        return
    done = {builder.name for builder in run.info.builders}
    waiting = [step for step in run.steps if step.builder.name not in done]
    uses = [(step.builder, use) for step in waiting for use in (*step.builder.field_uses, *step.uses)]
    point = Checkpoint(
        info=run.info,
        waiting=tuple(builder_info(run, step) for step in waiting),
        edges=tuple(run.inputs.edge(builder.name, *use, lambda name: _NOT_MADE) for builder, use in uses),
        modules=modules_used(run),
    )
    run.workspace.save_bytes(CHECKPOINT_FILE, msgspec.json.encode(point) + b"\n")
    run.instance.saved = run.info


def save(run: Run, running: RunningBuilder | None = None) -> None:
    """Add a line with what is new since the last, so that many builders do not each save all the others."""
    if (saved := run.instance.saved) is None:
        return
    info = run.instance.saved = run.info
    more = info.but(**{name: getattr(info, name)[len(getattr(saved, name)) :] for name in _GROWING})
    run.workspace.append_bytes(CHECKPOINT_FILE, msgspec.json.encode(Advance(more, running)) + b"\n")


def load(workspace: Workspace) -> Checkpoint | None:
    """As of its last whole line. None if it is missing, or a power cut tore it."""
    first, *lines = workspace.load_bytes(CHECKPOINT_FILE).split(b"\n")
    point, advances = None, []
    with suppress(msgspec.DecodeError):
        point = msgspec.json.decode(first, type=Checkpoint)
        for line in lines[:-1]:
            advances.append(msgspec.json.decode(line, type=Advance))
    if point is None:
        return None
    if advances:
        infos = [point.info, *(each.info for each in advances)]
        grown = {name: tuple(item for each in infos for item in getattr(each, name)) for name in _GROWING}
        point = point.but(info=infos[-1].but(**grown), running=advances[-1].running)
    made, done = point.info.columns, {builder.name for builder in point.info.builders}

    def with_digests(edge: Edge) -> Edge:
        own = {name: made[name].digest for name in edge.columns if name in made}
        return edge.but(columns=own) if edge.table == SELF else edge

    waiting = tuple(builder for builder in point.waiting if builder.name not in done)
    return point.but(waiting=waiting, edges=tuple(map(with_digests, point.edges)))


def save_rows(
    run: Run,
    builder: Builder,
    origins: Origins,
    asked: tuple[Rows, Keys],
    failed: Mapping[int, Failure],
    blank: Collection[int],
    applied: AppliedCorrections,
) -> None:
    """`asked` has the rows that wait for a call, and their keys."""
    run.workspace.save_bytes(file := keys_file(builder.name), [each.reshape(-1).data for each in asked])
    corrected = [
        (name, row, applied.marks[name][row].note, tagged.encode(value).decode())
        for name, cells in applied.cells.items()
        for row, value in cells.items()
    ]
    reused = put_origins(run.workspace.objects, origins)
    running = RunningBuilder(
        name=builder.name,
        dtypes=builder.spec.dtypes,
        file=file,
        origins=reused,
        asked=len(asked[0]),
        failed={row: why.cause for row, why in failed.items()},
        failure_kinds={row: why.kind for row, why in failed.items()},
        blank=sorted(blank),
        corrected=corrected,
        confirmed=[
            mark.note
            for marks in applied.marks.values()
            for mark in marks.values()
            if mark.state == "confirmed"
        ],
    )
    save(run, running)


def start_stream(run: Run, builder: Builder) -> None:
    run.workspace.save_bytes(STREAM_FILE, b"")
    key = tuple(builder.spec.primary_key)
    save(
        run, RunningBuilder(name=builder.name, dtypes=builder.spec.dtypes, primary_key=key, file=STREAM_FILE)
    )


def stream_row(run: Run, row: int, values: Sequence[Any], origin: tuple[str, int] | None) -> None:
    run.workspace.append_bytes(STREAM_FILE, tagged.encode([row, values, origin]) + b"\n")


def made_so_far(store: Store, workspace: Workspace, point: Checkpoint, builder: BuilderInfo) -> Made:
    """A waiting builder's columns. The cells that it has not made are failed."""
    running = point.running if point.running and point.running.name == builder.name else None
    shape = Shape(builder.columns, running.dtypes if running else {})
    rows: dict[int, list[Any]] = {}
    origins, failed = Origins.none(point.info.rows), running.failures() if running else {}
    if running and running.origins:
        origins = read_origins(running.origins, workspace.objects.find)
        rows = _recorded(store, workspace, running, builder, origins, shape, failed)
        rows |= {row: [None for _ in shape.columns] for row in running.blank}
    elif running:
        lines = workspace.load_bytes(running.file).split(b"\n")[:-1]
        streamed = [each for each in tagged.decode_all(lines) if builder.index or each[0] < point.info.rows]
        origins = Origins.none(len(streamed)) if builder.index else origins
        for place, (row, values, origin) in enumerate(streamed):
            rows[place if builder.index else row] = values
            if origin:
                origins.point(row, *origin)
    count = len(origins.segment)
    failed = {row: failed.get(row, NOT_MADE) for row in range(count) if row not in rows}
    made = Made({}, origins, [edge for edge in point.edges if edge.builder == builder.name], repeatable=False)
    for at, (name, dtype) in enumerate(zip(shape.columns, shape.dtypes, strict=True)):
        column = replace(
            dtype.column([rows[row][at] if row in rows else None for row in range(count)]), failed=failed
        )
        mine = [each for each in running.corrected if each[0] == name] if running else []
        made.columns[name] = (
            column.with_cells({r: tagged.decode(v.encode()) for _, r, _, v in mine}) if mine else column
        )
        confirmed = set(running.confirmed if running else ())
        made.marks[name] = {
            row: Mark("confirmed" if note in confirmed else "corrected", note) for _, row, note, _ in mine
        }
    return made


def _asked(workspace: Workspace, running: RunningBuilder, count: int) -> tuple[Rows, Keys]:
    """No row, if a power cut tore the file."""
    data = workspace.load_bytes(running.file)
    start = 0 if running.asked is None else 8 * running.asked
    if len(data) != start + KEY_BYTES * (count if running.asked is None else running.asked):
        return positions(0), np.zeros((0, KEY_BYTES), np.uint8)
    rows = positions(count) if running.asked is None else np.frombuffer(data[:start], np.int64)
    return rows, np.frombuffer(data[start:], np.uint8).reshape(-1, KEY_BYTES)


def _recorded(
    store: Store,
    workspace: Workspace,
    running: RunningBuilder,
    builder: BuilderInfo,
    origins: Origins,
    shape: Shape,
    failed: dict[int, Failure],
) -> dict[int, list[Any]]:
    asked, keys = _asked(workspace, running, len(origins.segment))
    texts: dict[int, bytes] = {}
    for name, members in origins.rows_by_segment().items():
        path = workspace.segment_path(name, staged=not store.catalog.segment(name))
        values = calls.read_calls(path, origins.number[members], ["value"])["value"].cast(pa.large_binary())
        texts |= {
            row: value for row, value in zip(members.tolist(), values.to_pylist(), strict=True) if value
        }
    sealed = [*store.catalog.segments(operation=workspace.folder.name), *workspace.sealed.values()]
    own = [
        (info, calls.read_segment(workspace.segment_path(info.id)))
        for info in sealed
        if info.pool == builder.pool
    ]
    for info, table in [*own, *workspace.unsealed(store.catalog)]:
        if info.pool != builder.pool or not len(keys):
            continue
        from_end = index_in(key_array(keys), table["key"].combine_chunks()[::-1])
        members = np.flatnonzero(from_end >= 0)
        numbers = len(table) - 1 - from_end[members]
        found = table.select(["value", "error"]).take(numbers).to_pydict()
        for row, number, value, error in zip(
            asked[members].tolist(), numbers.tolist(), *found.values(), strict=True
        ):
            if row not in running.failed and (error is None or row not in texts):
                origins.point(row, info.id, number)
                if error is None and value is not None:
                    texts[row] = value.encode()
                elif error is not None:
                    failed[row] = Failure(error)
    rows = {}
    for row, result in zip(texts, tagged.decode_all(texts.values()), strict=True):
        try:
            rows[row] = shape.split(result)
        except (UnstorableError, msgspec.DecodeError) as error:
            failed[row] = Failure(str(error))
    return rows
