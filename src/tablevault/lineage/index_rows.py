"""Follow a cell that a built-in index function made to the one source cell, or file, behind it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from tablevault.builders.functions.table_generation import create_data_table_from_table
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.cells.flows import EXPLODE
from tablevault.cells.inputs import SourceCells
from tablevault.cells.sources import InstanceCache
from tablevault.engine.steps.shape import match_names
from tablevault.files.incoming import ARTIFACT_NAME
from tablevault.lineage.explanation import File
from tablevault.store.arrivals import Delivery
from tablevault.store.instances import Instance
from tablevault.store.records import BuilderInfo
from tablevault.text.urls import url_scheme
from tablevault.values.column import Column, Rows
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
    gave = {name: name for name in read.columns}
    exploded = None
    if builder.code.function == EXPLODE:
        exploded = arguments.get("column") or read.columns[-1]
        del gave[exploded]
        gave |= {arguments.get("position", "position"): exploded, exploded: exploded}
    made = list(gave) if builder.columns == (ALL_COLUMNS,) else builder.columns
    came_from = {name: gave[given] for name, given in zip(made, match_names(made, list(gave)), strict=True)}
    if builder.settings.get("keep_old") or instance.info.by_hand:  # its rows are in an order of their own
        for name in own.primary_key:
            if came_from[name] != exploded:
                cells = source.column(came_from[name])
                wanted = in_type_of(cells, own.stored(name).take(np.array([row])))[0]
                is_same = pc.equal(comparable(cells).take(rows), wanted).fill_null(False)
                rows = rows[is_same.to_numpy(zero_copy_only=False)]
    elif exploded and source.primary_key and all(came_from.get(name) == name for name in source.primary_key):
        wanted_key = [own.stored(name).take(np.array([row])) for name in source.primary_key]
        rows = find_rows(source.key_columns, wanted_key)
    elif exploded:
        ends = source.kept(("ends", exploded, read.reference), lambda: _ends(source.column(exploded), rows))
        rows = rows[np.searchsorted(ends, [row], side="right")]
    else:
        options = {name: value for name, value in arguments.items() if name != "df"}
        kept = source.kept(
            ("kept", read.reference, repr(options)),
            lambda: create_data_table_from_table(pd.Series(rows), **options).iloc[:, 0].to_numpy(),
        )
        rows = kept[row : row + 1]
    return replace(read, columns=[came_from[column]], rows=rows)


def _ends(lists: Column, rows: Rows) -> Rows:
    if is_list(lists.array.type):
        lengths = pc.list_value_length(lists.take(rows).array).fill_null(0).to_numpy()
    else:
        lengths = [0 if each is None else len(each) for each in lists.values(rows)]
    return np.cumsum(lengths + np.isin(rows, list(lists.failed)), dtype=np.int64)  # a failed list gives a row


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
