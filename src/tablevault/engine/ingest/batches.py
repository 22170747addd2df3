"""Read and check incoming rows, and choose which of them enter, also where a key comes twice."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.ingest.upsert import differing
from tablevault.engine.steps.tabulate import tabulate, with_dtypes
from tablevault.errors import FormatError, advising, suggest
from tablevault.formats.incoming import ARTIFACT_NAME, FILE_NAME, FORMULA_FAILURES, Batch, ColumnsWithGaps
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.objects import Objects
from tablevault.store.tombstones import without_rows_of
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import Groups, check_key, key_at
from tablevault.values.plain import Artifact, Failure, UnstorableError
from tablevault.values.slices import Unread
from tablevault.values.text import shorten

Cells = Column | Unread
LeaveOut = Callable[[Mapping[str, Cells]], Rows]
"""Given the columns of some incoming rows: those of the rows that must not enter."""


@dataclass(frozen=True)
class Admitted:
    batch: Batch
    columns: dict[str, Cells]
    """Those of the key are in memory."""
    length: int
    left_out: int = 0
    given: Mapping[str, Rows] = field(default_factory=dict)
    """With a key: for each column that only some of the rows have, those rows."""

    def has(self, name: str | None) -> NDArray[np.bool_]:
        """Which rows have a column. With None, all."""
        mask = np.full(self.length, name is None or (name in self.columns and name not in self.given))
        if name and name in self.given:
            mask[self.given[name]] = True
        return mask


def slices_of(cells: Cells) -> Iterator[Column]:
    return iter(cells.read() if isinstance(cells, Unread) else [cells])


def admit(
    batch: Batch,
    key: Sequence[str],
    dtypes: Mapping[str, str],
    leave_out: LeaveOut,
    *,
    keeps_failed: bool,
    nullable: Sequence[str] = (),
) -> Admitted:
    """Nothing is stored yet, and a folder's files are not copied. Raises `UnstorableError`."""
    given = batch.read()
    try:
        read: Mapping[str, Any] = given if batch.is_typed else tabulate(given, [ALL_COLUMNS])
    except UnstorableError as error:
        raise UnstorableError(f"{batch.name}: {error}") from None
    columns: dict[str, Cells] = {}
    for name, cells in read.items():
        dtype = None if batch.is_typed else dtypes.get(name)
        typed = Unread(len(cells), partial(_typed, name, cells, dtype))
        columns[name] = typed if isinstance(cells, Unread) and name not in key else typed.whole()
    for name in key:
        if name not in columns:
            raise UnstorableError(
                f'{batch.name}: the primary key column "{name}" is missing.{suggest(name, columns)}'
            )
    # An error is logged, so the rows that are left out are not checked: it would quote them.
    length, unwanted = len(next(iter(columns.values()), ())), leave_out(columns)
    for name, cells in columns.items():
        if name in key or not keeps_failed:
            sound = Unread(len(cells), partial(_refusing_failed, batch, name, cells, unwanted, name in key))
            columns[name] = sound if isinstance(cells, Unread) else sound.whole()
    try:
        check_key(key, [columns[name].whole() for name in key], unwanted, nullable=nullable)
    except UnstorableError as error:
        raise UnstorableError(f"{batch.name}: {error}") from None
    present = given.given if key and isinstance(given, ColumnsWithGaps) else {}
    if not len(unwanted):
        return Admitted(batch, columns, length, given=present)
    staying = np.delete(positions(length), unwanted)
    present = {name: np.flatnonzero(np.isin(staying, rows)) for name, rows in present.items()}
    kept = {name: without_rows_of(cells, unwanted) for name, cells in columns.items()}
    return Admitted(batch, kept, len(staying), len(unwanted), present)


def only(admitted: Admitted, wanted: NDArray[np.bool_]) -> Admitted:
    def chosen(cells: Cells) -> Iterator[Column]:
        start = 0
        for each in slices_of(cells):
            yield each.take(np.flatnonzero(wanted[start : (start := start + len(each))]))

    length, columns = int(wanted.sum()), dict[str, Cells]()
    for name, cells in admitted.columns.items():
        rest = Unread(length, partial(chosen, cells))
        columns[name] = rest if isinstance(cells, Unread) else rest.whole()
    return replace(admitted, columns=columns, length=length)


def _typed(name: str, cells: Cells, dtype: str | None) -> Iterator[Column]:
    for each in slices_of(cells):
        yield with_dtypes({name: each}, {name: dtype})[name] if dtype else each


def _refusing_failed(batch: Batch, name: str, cells: Cells, ignored: Rows, is_key: bool) -> Iterator[Column]:
    start = 0
    for each in slices_of(cells):
        for row, why in each.failed.items():
            if start + row not in ignored and (is_key or why not in FORMULA_FAILURES.values()):
                raise UnstorableError(f'{batch.name}: column "{name}", row {start + row}: {why}')
        start += len(each)
        yield each


def with_documents(admitted: Admitted, objects: Objects, previous: Instance | None) -> Admitted:
    """A folder's rows with their files. One that the table has already is not copied or linked again."""
    if (documents := admitted.batch.documents) is None:
        return admitted
    held = _held_files(objects, previous)
    files: list[Artifact | None] = []
    failed = {}
    for row, name in enumerate(admitted.columns[FILE_NAME].whole().values()):
        path, checksum = documents[name]
        try:
            if checksum not in held or not objects.is_there(checksum):
                checksum = _copied(objects, path)
            files.append(Artifact(name, checksum))
        except OSError as error:
            if error.filename != path or error.filename2:  # the vault's disk is at fault, and not this file
                raise
            files.append(None)
            failed[row] = Failure(f"cannot read {name}: {error.strerror}")
    column = replace(Column.of_artifacts(files), failed=failed)
    return replace(admitted, columns={**admitted.columns, ARTIFACT_NAME: column})


def _copied(objects: Objects, path: str) -> str:
    if os.path.exists(path) and not os.path.isfile(path):  # a link to a pipe, which could be read for ever
        raise OSError(0, "it is not a regular file", path)
    return objects.put_file(path)


def _held_files(objects: Objects, previous: Instance | None) -> set[str]:
    """Checksums that a pin keeps in the vault."""
    has_many = previous and previous.info.shared_files and ARTIFACT_NAME in previous.info.columns
    column = previous.lend(objects, ARTIFACT_NAME) if previous and has_many else None
    with suppress(FormatError, FileNotFoundError):
        return {sum_ for files in (column.artifacts() if column else ()) for sum_ in files.values()}
    return set()


@dataclass(frozen=True)
class Gathered:
    """All the batches' rows, end to end. A *distinct* row stands for all of those with its key."""

    batches: Sequence[Admitted]
    columns: Mapping[str, StoredColumn]
    key: Sequence[Column]
    last_wins: bool

    @cached_property
    def batch_of(self) -> Rows:
        return np.repeat(positions(len(self.batches)), [each.length for each in self.batches])

    @cached_property
    def _groups(self) -> Rows | None:
        """Each row's distinct row, in the order of first appearance. None if no key comes twice."""
        if len(self.batches) < 2 or not self.key or (groups := Groups(self.key)).count == len(groups.codes):
            return None
        firsts = np.unique(groups.codes, return_index=True)[1]
        return np.argsort(np.argsort(firsts))[groups.codes].astype(np.int64)

    @property
    def has_repeats(self) -> bool:
        return self._groups is not None

    def rows(self, name: str | None = None) -> Rows:
        """For each distinct row, the row that counts. With `name`, among the rows that have that column.

        -1 where none has. Raises `UnstorableError` if two differ, unless the last wins.
        """
        has = np.concatenate([np.zeros(0, bool), *(each.has(name) for each in self.batches)])
        if (groups := self._groups) is None:
            return np.where(has, positions(len(has)), -1)
        rows = np.flatnonzero(has)[:: -1 if self.last_wins else 1]
        present, firsts = np.unique(groups[rows], return_index=True)
        chosen = np.full(groups.max() + 1, -1, np.int64)
        chosen[present] = rows[firsts]
        if name and not self.last_wins:
            again, column = rows[chosen[groups[rows]] != rows], self.columns[name]
            for row in again[differing(column, chosen[groups[again]], column, again)][:1].tolist():
                raise self.clash(row, name, self.batches[self.batch_of[chosen[groups[row]]]].batch.name)
        return chosen

    def clash(self, row: int, name: str, other: str, count: int = 1) -> UnstorableError:
        more = f" ({count:,} rows differ there)" if count > 1 else ""
        message = (
            f"{self.batches[self.batch_of[row]].batch.name}: the key {shorten(key_at(self.key, row))} "
            f'is in {other} already, with another value of "{name}"{more}. '
            'To let the later row replace the earlier, pass mode="upsert".'
        )
        return advising(UnstorableError(message), "mode")
