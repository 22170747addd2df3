"""Built-in functions that make rows."""

import os
import random
import shutil
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from tablevault.builders.expanding import items_of
from tablevault.errors import ArgumentError, suggest
from tablevault.formats.tables.options import ReadOptions
from tablevault.store.watching import Watch, folder_patterns, list_files
from tablevault.values.plain import Failure
from tablevault.values.text import printable, shorten

Options = dict[str, Any] | None
Dtypes = dict[str, str] | None


def create_paper_table_from_folder(
    folder_dir: str,
    artifact_folder: str,
    extension: str | Sequence[str] | None = None,
    copies: int = 1,
    recursive: bool = False,
    glob: str | Sequence[str] | None = None,
) -> dict[str, list[Any]]:
    """Copy a folder's files in as artifacts: `file_name`, `artifact_name` and `original_path`.

    Hidden files are left out. With `copies`, each file gives that many rows: `a.txt`, `a_2.txt` and so on.
    """
    if type(copies) is not int or copies < 1:
        raise ArgumentError(f"copies must be a whole number from 1 up, not {copies!r}")
    table: dict[str, list[Any]] = {"file_name": [], "artifact_name": [], "original_path": []}
    watch = Watch(os.path.abspath(folder_dir), True, folder_patterns(extension, glob), recursive)
    for found, path in list_files(watch).items():
        name = printable(found)
        artifact = _copy(path, os.path.join(artifact_folder, name), name)
        first = PurePosixPath(name)
        others = [str(first.with_stem(f"{first.stem}_{number}")) for number in range(2, copies + 1)]
        table["file_name"] += [name, *others]
        table["artifact_name"] += [artifact] * copies
        table["original_path"] += [printable(path)] * copies
    return table


def _copy(source: str, target: str, name: str) -> str | Failure:
    if "/" in name:
        os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.lexists(target):
        return Failure(f"cannot keep {name}: the vault's file system takes its name for another file's")
    try:
        shutil.copyfile(source, target)
    except OSError as error:
        if error.filename != source or error.filename2:  # the vault's disk is at fault, and not this file
            raise
        return Failure(f"cannot read {name}: {error.strerror}")
    return name


def create_data_table_from_table(
    df: Any, nrows: int | None = None, random_sample: bool = False, seed: int = 0
) -> Any:
    """The rows of a dataframe or Series: all, the first `nrows`, or a seeded sample in their order."""
    frame = _as_frame(df)
    if nrows is None:
        return frame
    if type(nrows) is not int or nrows < 0:
        raise ArgumentError(f"nrows must be a whole number from 0 up, not {nrows!r}")
    if not random_sample:
        return frame.iloc[:nrows]
    generator = random.Random(seed)  # random() alone is promised to be the same in every Python
    draws = [generator.random() for _ in range(len(frame))]
    return frame.iloc[np.sort(np.argsort(draws, kind="stable")[:nrows])]


def create_data_table_from_list(vals: Any) -> list[Any]:
    """One row for each item: a value, a list of a row's values, or a dict of them."""
    if not isinstance(vals, list | tuple | pd.Series | np.ndarray):
        raise ArgumentError(f"vals must be a list, not {shorten(vals)}")
    return list(vals)


def create_data_table_from_file(path: str, options: Options = None, dtypes: Dtypes = None) -> dict[str, Any]:
    """The table in a CSV, TSV, Excel, JSON, JSONL or Parquet file. The rest is as for `ingest`."""
    from tablevault.formats.tables.files import read_table

    return read_table(Path(path), read_options(options or {}), dtypes)


def create_data_table_from_csv(csv_file_path: str) -> dict[str, Any]:
    """The table in a CSV file."""
    is_named = Path(csv_file_path).suffix.lower() in (".csv", ".tsv")
    return create_data_table_from_file(csv_file_path, None if is_named else {"format": "csv"})


def read_options(options: dict[str, Any]) -> ReadOptions:
    known = [field.name for field in fields(ReadOptions)]
    for name in options:
        if name not in known:
            raise ArgumentError(f'"{name}" is not an option for reading a table.{suggest(name, known)}')
    return ReadOptions(**options)


def explode(df: Any, column: str | None = None, position: str = "position") -> Any:
    """One row for each item of a column of lists (by default the last); null and empty lists give none.

    Gives the other columns, then `position` (the item's place in its list, from 0), then the item.
    A failed list gives one failed item, so that what is made from the items is failed too.
    """
    frame = _as_frame(df)
    column = frame.columns[-1] if column is None else column
    if column not in frame.columns:
        raise ArgumentError(f'there is no column "{column}" to explode.{suggest(column, frame.columns)}')
    if position in frame.columns:
        raise ArgumentError(f'there is a column "{position}" already; pass another name as position')
    rows, places, items = items_of({column: list(frame[column])})
    repeated = frame.drop(columns=column).iloc[rows]
    return {**dict(repeated.items()), position: places, **items}


def _as_frame(df: Any) -> Any:
    if not isinstance(df, pd.DataFrame | pd.Series):
        raise ArgumentError(f"df must be a table or a column, such as <<docs.file_name>>, not {shorten(df)}")
    return df.to_frame() if isinstance(df, pd.Series) else df
