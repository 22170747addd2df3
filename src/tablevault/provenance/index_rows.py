"""Follow a cell that a built-in index function made to the one source cell, or file, behind it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from tablevault.builders.functions.table_generation import create_data_table_from_table
from tablevault.builders.references.source import Source
from tablevault.builders.shape import match_names
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.formats.incoming import ARTIFACT_NAME
from tablevault.provenance.flows import EXPLODE
from tablevault.provenance.sources import InstanceCache
from tablevault.provenance.stored_builder import SourceCells
from tablevault.reads.explain.explanation import File
from tablevault.store.arrivals import Delivery
from tablevault.store.instances import Instance
from tablevault.store.locations import url_scheme
from tablevault.store.records import BuilderInfo
from tablevault.store.tombstones import forgotten_keys
from tablevault.values.column import AnyColumn, Rows
from tablevault.values.hashing import is_list
from tablevault.values.keys import comparable, find_rows, in_type_of


def source_cell(
    cache: InstanceCache,
    instance: Instance,
    builder: BuilderInfo,
    cell: tuple[int, str],
    arguments: Mapping[str, Any],
    read: SourceCells,
) -> SourceCells:
    """Of all the cells in `read`, the one that was copied or exploded. None, for a row that is only kept."""
    if read.instance is None or read.rows is None or builder.code is None:
        return read
    (row, column), rows = cell, read.rows
    own, source = cache.source(instance), cache.source(read.instance)
    came_from, exploded = source_columns(builder, arguments, read.columns)
    if not has_source_order(cache, instance, builder):
        for name in own.primary_key:
            if came_from[name] != exploded:
                cells = source.column(came_from[name])
                wanted = in_type_of(cells, own.stored(name).take(np.array([row])))[0]
                is_same = pc.equal(comparable(cells).take(rows), wanted).fill_null(False)
                rows = rows[is_same.to_numpy(zero_copy_only=False)]
    elif exploded and source.primary_key and all(came_from.get(name) == name for name in source.primary_key):
        wanted_key = [own.stored(name).take(np.array([row])) for name in source.primary_key]
        rows = find_rows(source.key_columns, wanted_key)
    else:
        rows = source_rows(source, arguments, read, exploded)[row : row + 1]
    return replace(read, columns=[came_from[column]], rows=rows)


def source_columns(
    builder: BuilderInfo, arguments: Mapping[str, Any], read: Sequence[str]
) -> tuple[dict[str, str], str | None]:
    """The source column of each of the builder's columns, and the one that it explodes."""
    gave = {name: name for name in read}
    exploded = None
    if builder.code and builder.code.function == EXPLODE:
        exploded = arguments.get("column") or read[-1]
        del gave[exploded]
        gave |= {arguments.get("position", "position"): exploded, exploded: exploded}
    made = list(gave) if builder.columns == (ALL_COLUMNS,) else builder.columns
    given = match_names(made, list(gave))
    return {name: gave[each] for name, each in zip(made, given, strict=True)}, exploded


def has_source_order(cache: InstanceCache, instance: Instance, builder: BuilderInfo) -> bool:
    """Whether its rows are just those that the function gives for its source, in that order."""
    info = instance.info
    if builder.settings.get("keep_old") or info.by_hand or info.unsettled:
        return False
    return not forgotten_keys(cache.store, instance.table)


def source_rows(
    source: Source, arguments: Mapping[str, Any], read: SourceCells, exploded: str | None
) -> Rows:
    """The source row of each row that the function gives."""
    rows = read.rows
    assert rows is not None
    if exploded:
        return source.kept(
            ("items", exploded, read.reference),
            lambda: np.repeat(rows, _counts(source.stored(exploded), rows)),
        )
    options = {name: value for name, value in arguments.items() if name != "df"}
    return source.kept(
        ("kept", read.reference, repr(options)),
        lambda: np.asarray(create_data_table_from_table(pd.Series(rows), **options).iloc[:, 0], np.int64),
    )


def _counts(column: AnyColumn, rows: Rows) -> Rows:
    lengths = [np.zeros(0, np.int64)]
    for lists in map(column.take, column.batches(rows)):
        if is_list(lists.array.type):
            lengths.append(pc.list_value_length(lists.array).fill_null(0).to_numpy())
        else:
            lengths.append(np.array([0 if each is None else len(each) for each in lists.values()], np.int64))
    return np.asarray(
        np.concatenate(lengths) + np.isin(rows, list(column.failed))
    )  # a failed list gives a row


def source_file(cache: InstanceCache, instance: Instance, builder: BuilderInfo, row: int) -> File | None:
    """The file that a row was read from. Where a folder's file was not kept, the folder."""
    watched = next((each for each in instance.info.sources if each.builder == builder.name), None)
    if watched is None:
        return None
    return _file(
        cache, instance, watched.path, watched.checksum, builder.columns if watched.folder else (), row
    )


def delivered_file(cache: InstanceCache, instance: Instance, delivery: Delivery, row: int) -> File | None:
    if delivery.path is None:
        return None
    columns = [ARTIFACT_NAME] if delivery.folder else []
    return _file(cache, instance, delivery.path, delivery.checksum, columns, row)


def _file(
    cache: InstanceCache,
    instance: Instance,
    place: str,
    checksum: str | None,
    columns: Sequence[str],
    row: int,
) -> File:
    """`columns` may hold a folder's file."""
    is_local = place != "-" and not url_scheme(place)
    path, own = os.path.join(instance.layout.root, place) if is_local else place, cache.source(instance)
    for name in columns:
        if name in own.artifact_columns and (artifact := own.stored(name).value(row)):
            inside = os.path.join(path, *artifact.name.split("/")) if is_local else f"{path}/{artifact.name}"
            return File(path=inside, checksum=artifact.checksum)
    return File(path=path, checksum=checksum)
