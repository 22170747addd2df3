"""What an unfinished execution has made so far, from its checkpoint and its journals."""

import secrets
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.builders.shape import Shape
from tablevault.store import calls
from tablevault.store.building import Made
from tablevault.store.calls import Keys, Origins, index_in, key_array, read_origins
from tablevault.store.marks import Mark
from tablevault.store.records import SELF, BuilderInfo, Edge, InstanceInfo
from tablevault.store.store import Store
from tablevault.store.unfinished import CHECKPOINT_FILE, GROWING_FIELDS, Advance, Checkpoint, RunningBuilder
from tablevault.store.workspace import Workspace
from tablevault.values import tagged
from tablevault.values.column import Frame, Rows, positions
from tablevault.values.hashing import KEY_BYTES
from tablevault.values.plain import NOT_MADE, Failure, UnstorableError


def load_checkpoint(workspace: Workspace) -> Checkpoint | None:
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
        grown = {
            name: tuple(item for each in infos for item in getattr(each, name)) for name in GROWING_FIELDS
        }
        point = point.but(info=infos[-1].but(**grown), running=advances[-1].running)
    made, done = point.info.columns, {builder.name for builder in point.info.builders}

    def with_digests(edge: Edge) -> Edge:
        own = {name: made[name].digest for name in edge.columns if name in made}
        return edge.but(columns=own) if edge.table == SELF else edge

    waiting = tuple(builder for builder in point.waiting if builder.name not in done)
    return point.but(waiting=waiting, edges=tuple(map(with_digests, point.edges)))


def split_checkpoint(
    store: Store, workspace: Workspace, point: Checkpoint
) -> tuple[InstanceInfo, list[tuple[BuilderInfo, Made]]]:
    """The finished part, and the columns of each builder that is not finished."""
    rest = []
    for builder in point.waiting:
        made = _made_so_far(store, workspace, point, builder)
        if builder.index:
            key = point.running.primary_key if point.running else ()
            point = point.but(info=point.info.but(rows=len(made.origins.segment), primary_key=key))
        rest.append((builder, made))
    return point.info, rest


def partial_frame(store: Store, operation_id: str) -> Frame:
    """Cells that are not made yet are null. Raises `FileNotFoundError` if the operation has moved on."""
    workspace = Workspace.of(store.layout, operation_id)
    if (point := load_checkpoint(workspace)) is None:
        if not workspace.folder.exists():
            raise FileNotFoundError(workspace.folder)
        return Frame({}, 0)
    info, rest = split_checkpoint(store, workspace, point)
    columns = {column.name: workspace.column(column, placed=True).whole() for column in info.schema}
    for _, made in rest:
        for name, cells in made.columns.items():
            column = columns[name] = cells.whole()
            if column.artifacts:
                folder = workspace.view(secrets.token_hex(8))
                workspace.place(column.artifacts, folder)
                columns[name] = column.but(folder=str(folder))
    return Frame(columns, info.rows)


def _made_so_far(store: Store, workspace: Workspace, point: Checkpoint, builder: BuilderInfo) -> Made:
    """A waiting builder's columns. The cells that it has not made are failed."""
    running = point.running if point.running and point.running.name == builder.name else None
    shape = Shape(builder.columns, running.dtypes if running else {})
    rows: dict[int, list[Any]] = {}
    origins, failed = Origins.none(point.info.rows), running.failures() if running else {}
    if running and running.origins:
        origins = read_origins(running.origins, workspace.objects.find)
        texts, failed = _recorded(store, workspace, running, builder.pool, origins)
        for row, result in zip(texts, tagged.decode_all(texts.values()), strict=True):
            try:
                rows[row] = shape.split(result)
            except (UnstorableError, msgspec.DecodeError) as error:
                failed[row] = Failure(str(error))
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
    made = Made({}, origins, [edge for edge in point.edges if edge.builder == builder.name])
    for at, (name, dtype) in enumerate(zip(shape.columns, shape.dtypes, strict=True)):
        cells = [rows[row][at] if row in rows else None for row in range(count)]
        column = dtype.column(cells).but(failed=failed)
        mine = [each for each in running.corrected if each[0] == name] if running else []
        corrected = {row: tagged.decode(value.encode()) for _, row, _, value in mine}
        made.columns[name] = column.with_cells(corrected) if corrected else column
        states = dict.fromkeys(running.confirmed if running else (), "confirmed")
        made.marks[name] = {row: Mark(states.get(note, "corrected"), note) for _, row, note, _ in mine}
    return made


def _asked(workspace: Workspace, running: RunningBuilder, count: int) -> tuple[Rows, Keys]:
    """The rows that the builder is asking for, and their call keys. Empty if a power cut tore the file."""
    data = workspace.load_bytes(running.file)
    start = 0 if running.asked is None else 8 * running.asked
    if len(data) != start + KEY_BYTES * (count if running.asked is None else running.asked):
        return positions(0), np.zeros((0, KEY_BYTES), np.uint8)
    rows = positions(count) if running.asked is None else np.frombuffer(data[:start], np.int64)
    return rows, np.frombuffer(data[start:], np.uint8).reshape(-1, KEY_BYTES)


def _recorded(
    store: Store, workspace: Workspace, running: RunningBuilder, pool: str, origins: Origins
) -> tuple[dict[int, bytes], dict[int, Failure]]:
    """The results and the errors of a builder's calls, by row. `origins` gains the calls made since."""
    asked, keys = _asked(workspace, running, len(origins.segment))
    texts, failed = dict[int, bytes](), running.failures()
    for name, members in origins.rows_by_segment().items():
        path = workspace.segment_path(name, staged=not store.catalog.segment(name))
        values = calls.read_calls(path, origins.number[members], ["value"])["value"].cast(pa.large_binary())
        recorded = zip(members.tolist(), values.to_pylist(), strict=True)
        texts |= {row: value for row, value in recorded if value}
    sealed = [*store.catalog.segments(operation=workspace.folder.name), *workspace.sealed.values()]
    own = [(one, calls.read_segment(workspace.segment_path(one.id))) for one in sealed if one.pool == pool]
    for info, table in [*own, *workspace.unsealed(store.catalog)]:
        if info.pool != pool or not len(keys):
            continue
        from_end = index_in(key_array(keys), table["key"].combine_chunks()[::-1])
        members = np.flatnonzero(from_end >= 0)
        numbers = len(table) - 1 - from_end[members]
        found = table.select(["value", "error"]).take(numbers).to_pydict()
        rows = asked[members].tolist()
        for row, number, value, error in zip(rows, numbers.tolist(), *found.values(), strict=True):
            if row not in running.failed and (error is None or row not in texts):
                origins.point(row, info.id, number)
                if error is None and value is not None:
                    texts[row] = value.encode()
                elif error is not None:
                    failed[row] = Failure(error)
    return texts, failed
