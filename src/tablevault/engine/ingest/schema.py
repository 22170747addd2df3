"""Give a column one type, across the files that have it and the table that they join."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from tablevault.engine.ingest.batches import Admitted, Cells, slices_of
from tablevault.errors import advising
from tablevault.store import packing
from tablevault.store.column_writer import put_slices
from tablevault.store.columns import StoredColumn
from tablevault.store.objects import Objects
from tablevault.values import slices
from tablevault.values.column import Column
from tablevault.values.equality import differing_cells
from tablevault.values.plain import UnstorableError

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
    texts = [
        cells for cells in given if (blank := _blank_of(cells)) is not None and blank.type_name == "string"
    ]
    arrays = (each.array for cells in texts for each in slices_of(cells))
    return bool(texts) and all(
        pc.all(pc.match_substring_regex(each, _CODE), min_count=0).as_py() for each in arrays
    )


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
            message = (
                f'{source}: column "{name}" is {own.type_name}, but {blank.type_name} in {owner}. '
                f'Give it one type with dtypes={{"{name}": ...}}, or mend {source}.'
            )
            raise advising(UnstorableError(message), "dtypes")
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
    is_open = "json" in (blank.encoding, own.encoding) or all(
        each.encoding == "plain" and pa.types.is_nested(each.array.type) for each in (blank, own)
    )
    is_mixed = both.encoding == "json" and (not is_open or "artifact" in (blank.encoding, own.encoding))
    return None if is_mixed else both


def _wider(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """For two kinds of number, or two units of time."""
    both = (one, other)
    if all(map(pa.types.is_integer, both)):
        return pa.int64()
    if all(pa.types.is_integer(each) or pa.types.is_decimal(each) for each in both):
        shapes = [(getattr(each, "precision", _INTEGER_DIGITS), getattr(each, "scale", 0)) for each in both]
        scale = max(scale for _, scale in shapes)
        digits = scale + max(precision - scale for precision, scale in shapes)
        return pa.decimal128(min(digits, 38), scale)  # `fitted` refuses a value that needs more
    if all(
        pa.types.is_integer(each) or pa.types.is_floating(each) or pa.types.is_decimal(each) for each in both
    ):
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
            message = (
                f'{source}: column "{name}" must become {blank.type_name}, which cannot hold all its '
                f'values exactly. Give it one type with dtypes={{"{name}": ...}}.'
            )
            raise advising(UnstorableError(message), "dtypes")
        return replace(cells, array=cast, pandas=blank.pandas)
    if cells.array.null_count == len(cells) or slices.has_type_of(slices.common_type(blank, cells), blank):
        return slices.in_type(cells, blank)
    return cells


def nulls(blank: Column, count: int) -> Iterator[Column]:
    step = packing.PART_ROWS // (64 if blank.encoding == "vector" else 1) or 1
    for start in range(0, count, step):
        yield replace(blank, array=pa.chunked_array([pa.nulls(min(step, count - start), blank.array.type)]))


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
                message = (
                    f'{each.batch.name} has a column "{name}" and no "{meant}". If they are one, rename it '
                    f'there. To add it as another column, give its type in dtypes={{"{name}": ...}}.'
                )
                raise advising(UnstorableError(message), "dtypes")
        known |= dict.fromkeys(each.columns)


def in_type(
    objects: Objects, name: str, old: StoredColumn | None, blank: Column, count: int, *, is_key: bool
) -> StoredColumn:
    """A column of the table in the type that it is to have; all null, if the table lacks it."""
    if old and slices.has_type_of(old.blank, blank):
        return old
    cells = (fitted(each, blank, name, "the table") for each in old.slices()) if old else nulls(blank, count)
    return put_slices(objects, name, chain([blank], cells), is_key=is_key)
