"""Make one table of the incoming batches: check the rows, give each column one type, settle repeated keys."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.ingest.upsert import differing
from tablevault.engine.steps.tabulate import tabulate, with_dtypes
from tablevault.errors import FormatError, advising, suggest
from tablevault.formats.incoming import ARTIFACT_NAME, FILE_NAME, FORMULA_FAILURES, Batch, ColumnsWithGaps
from tablevault.store import packing
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.objects import Objects
from tablevault.store.tombstones import without_rows_of
from tablevault.values import slices
from tablevault.values.column import Column, Rows, positions
from tablevault.values.equality import differing_cells
from tablevault.values.keys import Groups, check_key, key_at
from tablevault.values.lazy import pc
from tablevault.values.plain import Artifact, Failure, UnstorableError
from tablevault.values.records import Record
from tablevault.values.slices import Unread
from tablevault.values.text import shorten

Cells = Column | Unread
LeaveOut = Callable[[Mapping[str, Cells]], Rows]
"""Given the columns of some incoming rows: those of the rows that must not enter."""


class Admitted(Record, frozen=True):
    batch: Batch
    columns: dict[str, Cells]
    """Those of the key are in memory."""
    length: int
    left_out: int = 0
    given: Mapping[str, Rows] = {}
    """With a key: for each column that only some of the rows have, those rows."""

    def has(self, name: str | None) -> NDArray[np.bool_]:
        """Which rows have a column. With None, all."""
        mask = np.full(self.length, name is None or (name in self.columns and name not in self.given))
        if name and name in self.given:
            mask[self.given[name]] = True
        return mask

    def without(self, rows: Rows) -> "Admitted":
        if not len(rows):
            return self
        staying = np.delete(positions(self.length), rows)
        given = {name: np.flatnonzero(np.isin(staying, own)) for name, own in self.given.items()}
        columns = {name: without_rows_of(cells, rows) for name, cells in self.columns.items()}
        return self.but(columns=columns, length=len(staying), given=given)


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
            message = f'{batch.name}: the primary key column "{name}" is missing.{suggest(name, columns)}'
            raise UnstorableError(message)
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
    return Admitted(batch, columns, length, len(unwanted), present).without(unwanted)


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
                if os.path.exists(path) and not os.path.isfile(path):  # a pipe could be read for ever
                    raise OSError(0, "it is not a regular file", path)
                checksum = objects.put_file(path)
            files.append(Artifact(name, checksum))
        except OSError as error:
            if error.filename != path or error.filename2:  # the vault's disk is at fault, and not this file
                raise
            files.append(None)
            failed[row] = Failure(f"cannot read {name}: {error.strerror}")
    column = Column.of_artifacts(files).but(failed=failed)
    return admitted.but(columns={**admitted.columns, ARTIFACT_NAME: column})


def _held_files(objects: Objects, previous: Instance | None) -> set[str]:
    """Checksums that a pin keeps in the vault."""
    has_many = previous and previous.info.shared_files and ARTIFACT_NAME in previous.info.columns
    column = previous.lend(objects, ARTIFACT_NAME) if previous and has_many else None
    with suppress(FormatError, FileNotFoundError):
        return {sum_ for files in (column.artifacts() if column else ()) for sum_ in files.values()}
    return set()


class Gathered(Record, frozen=True, dict=True):
    """All the batches' rows, end to end. A *distinct* row stands for all of those with its key."""

    batches: Sequence[Admitted]
    columns: Mapping[str, StoredColumn]
    key: Sequence[Column]
    last_wins: bool

    @cached_property
    def batch_of(self) -> Rows:
        return np.repeat(positions(len(self.batches)), [each.length for each in self.batches])

    @cached_property
    def groups(self) -> Rows | None:
        """Each row's distinct row, in the order of first appearance. None if no key comes twice."""
        if len(self.batches) < 2 or not self.key or (groups := Groups(self.key)).count == len(groups.codes):
            return None
        firsts = np.unique(groups.codes, return_index=True)[1]
        return np.argsort(np.argsort(firsts))[groups.codes].astype(np.int64)

    def rows(self, name: str | None = None) -> Rows:
        """For each distinct row, the row that counts. With `name`, among the rows that have that column.

        -1 where none has. Raises `UnstorableError` if two differ, unless the last wins.
        """
        has = np.concatenate([np.zeros(0, bool), *(each.has(name) for each in self.batches)])
        if (groups := self.groups) is None:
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
        where = f"{self.batches[self.batch_of[row]].batch.name}: the key {shorten(key_at(self.key, row))}"
        advice = 'To let the later row replace the earlier, pass mode="upsert".'
        message = f'{where} is in {other} already, with another value of "{name}"{more}. {advice}'
        return advising(UnstorableError(message), "mode")


_UNITS = ("s", "ms", "us", "ns")
_CODE = "^[+]?[0-9A-Z -]*[0-9][0-9A-Z -]*$"
_INTEGER_DIGITS = 20


def has_text(column: StoredColumn) -> bool:
    return column.blank.type_name == "string" and _has_values(column)


def _has_values(column: StoredColumn) -> bool:
    """Only as much is read as it takes to find one."""
    return any(each.array.null_count < len(each) for each in column.slices())


def text_columns(old: Mapping[str, StoredColumn], batches: Sequence[Admitted]) -> set[str]:
    """The columns to which the files, or the table and a file, give types that only text can hold together.

    A table's column becomes text only for codes, such as 02134 after 94110, and not for a stray `n/a`.
    """
    found = set()
    for name in {name for each in batches if each.batch.takes_as_text for name in each.columns}:
        given = [each.columns[name] for each in batches if name in each.columns]
        if name in old and pa.types.is_integer(old[name].blank.array.type) and _are_codes(given):
            found.add(name)
        elif len(given) > 1 and not (name in old and _has_values(old[name])):
            try:
                common_blank(name, None, batches)
            except UnstorableError:
                found.add(name)
    return found


def _are_codes(given: Sequence[Cells]) -> bool:
    texts = [cells for cells in given if getattr(_blank_of(cells), "type_name", None) == "string"]
    matches = (pc.match_substring_regex(each.array, _CODE) for cells in texts for each in slices_of(cells))
    return bool(texts) and all(pc.all(each, min_count=0).as_py() for each in matches)


def common_blank(name: str, old: StoredColumn | None, batches: Sequence[Admitted]) -> Column:
    """The column's type, as a column with no rows. Cells that are all null fit any type."""
    blank, owner = (old.blank, "the table") if old else (None, "")
    given = [(each.batch.name, each.columns[name]) for each in batches if name in each.columns]
    for source, cells in given:
        if (own := _blank_of(cells)) is None:
            continue
        both = own if blank is None else _reconciled(blank, own, cells)
        if both is None and old and blank is old.blank and old.nulls().all():
            both = own
        if both is None:
            assert blank is not None
            clash = f'{source}: column "{name}" is {own.type_name}, but {blank.type_name} in {owner}.'
            raise _needs_dtypes(f'{clash} Give it one type with dtypes={{"{name}": ...}}, or mend {source}.')
        blank, owner = both, owner or source
    return next(slices_of(given[0][1])).sliced(0, 0) if blank is None else blank


def _blank_of(cells: Cells) -> Column | None:
    return next((each.sliced(0, 0) for each in slices_of(cells) if each.array.null_count < len(each)), None)


def _reconciled(blank: Column, own: Column, cells: Cells) -> Column | None:
    """The earlier type where it holds the new cells, since then nothing that is stored need change."""
    one, other = blank.array.type, own.array.type
    if slices.has_type_of(blank, own):
        return slices.common_type(blank, own) if blank.pandas.startswith("category") else blank
    if blank.encoding == own.encoding == "plain" and (wide := _wider(one, other)):
        fits = all(_exactly(each, one) is not None for each in slices_of(cells))
        if fits and not blank.pandas.startswith("category"):
            return blank
        return Column(pa.chunked_array([pa.array([], one if fits else wide)]))
    both = slices.common_type(blank, own)
    is_nested = all(each.encoding == "plain" and pa.types.is_nested(each.array.type) for each in (blank, own))
    is_open = is_nested or "json" in (blank.encoding, own.encoding)
    is_mixed = both.encoding == "json" and (not is_open or "artifact" in (blank.encoding, own.encoding))
    return None if is_mixed else both


def _wider(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """For two kinds of number, or two units of time."""
    both = (one, other)
    if all(map(pa.types.is_integer, both)):
        return pa.int64()
    inexact = [each for each in both if not (pa.types.is_integer(each) or pa.types.is_decimal(each))]
    if not inexact:
        shapes = [(getattr(each, "precision", _INTEGER_DIGITS), getattr(each, "scale", 0)) for each in both]
        scale = max(scale for _, scale in shapes)
        digits = scale + max(precision - scale for precision, scale in shapes)
        return pa.decimal128(min(digits, 38), scale)  # `fitted` refuses a value that needs more
    if all(map(pa.types.is_floating, inexact)):
        return pa.float64()
    if pa.date32() in both and pa.types.is_timestamp(moment := other if one == pa.date32() else one):
        return None if moment.tz else moment
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other) and bool(one.tz) == bool(other.tz):
        return pa.timestamp(max(one.unit, other.unit, key=_UNITS.index), one.tz)
    if pa.types.is_duration(one) and pa.types.is_duration(other):
        return pa.duration(max(one.unit, other.unit, key=_UNITS.index))
    return None


def _exactly(cells: Column, kind: pa.DataType) -> pa.ChunkedArray | None:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        cast = cells.array.cast(kind)
        if not differing_cells(cells, Column(cast.cast(cells.array.type))).any():
            return cast
    return None


def fitted(cells: Column, blank: Column, name: str, source: str) -> Column:
    """The cells in the type that `common_blank` gave."""
    kind = blank.array.type
    is_plain = cells.encoding == blank.encoding == "plain"
    if is_plain and cells.array.type != kind and _wider(cells.array.type, kind):
        if (cast := _exactly(cells, kind)) is None:
            why = f"must become {blank.type_name}, which cannot hold all its values exactly"
            advice = f'Give it one type with dtypes={{"{name}": ...}}.'
            raise _needs_dtypes(f'{source}: column "{name}" {why}. {advice}')
        return cells.but(array=cast, pandas=blank.pandas)
    if cells.array.null_count == len(cells) or slices.has_type_of(slices.common_type(blank, cells), blank):
        return slices.in_type(cells, blank)
    return cells


def nulls(blank: Column, count: int) -> Iterator[Column]:
    step = packing.PART_ROWS // (64 if blank.encoding == "vector" else 1) or 1
    for start in range(0, count, step):
        yield blank.but(array=pa.chunked_array([pa.nulls(min(step, count - start), blank.array.type)]))


def lined_up(name: str, blank: Column, batches: Sequence[Admitted]) -> Iterator[Column]:
    """One column of all the batches, end to end, with nulls for those that lack it."""
    yield blank
    for each in batches:
        if name not in each.columns:
            yield from nulls(blank, each.length)
        else:
            for cells in slices_of(each.columns[name]):
                yield fitted(cells, blank, name, each.batch.name)


def refuse_respelled(old: Collection[str], batches: Sequence[Admitted], declared: Collection[str]) -> None:
    """Refuse a new column that stands in for a known one, but for letter case and punctuation."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.casefold())) or name

    known = dict.fromkeys(old)
    for each in batches:
        lacking = {letters(name): name for name in known if name not in each.columns}
        for name in each.columns:
            if name not in known and name not in declared and (meant := lacking.get(letters(name))):
                raise _needs_dtypes(
                    f'{each.batch.name} has a column "{name}" and no "{meant}". If they are one, rename it '
                    f'there. To add it as another column, give its type in dtypes={{"{name}": ...}}.'
                )
        known |= dict.fromkeys(each.columns)


def in_type(name: str, old: StoredColumn | None, blank: Column, count: int) -> Iterator[Column]:
    """A column of the table in the type that it is to have; all null, if the table lacks it."""
    cells = (fitted(each, blank, name, "the table") for each in old.slices()) if old else nulls(blank, count)
    return chain([blank], cells)


def _needs_dtypes(message: str) -> UnstorableError:
    return advising(UnstorableError(message), "dtypes")
