"""The options for reading a table file whose format or layout is ambiguous."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tablevault.errors import ArgumentError, suggest
from tablevault.formats.decoding import check_encoding

_DELIMITED = ("csv", "tsv")
_GRIDS = (*_DELIMITED, "excel")
_JSON = ("json", "jsonl")
FORMATS = (*_GRIDS, *_JSON, "parquet")


def _option(formats: tuple[str, ...], choices: tuple[str, ...] = ()) -> Any:
    """A field that applies to these formats. With `choices`, its value must be one of them."""
    return field(default=None, metadata={"formats": formats, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a table file. `None` means detect it from the file; a bad value raises `ArgumentError`."""

    format: str | None = _option(FORMATS, FORMATS)
    """csv, tsv, excel, json, jsonl or parquet, where the suffix does not say."""
    encoding: str | None = _option((*_DELIMITED, *_JSON))
    """The text encoding, such as cp1251, of a file that is not UTF-8 and has no byte-order mark."""
    delimiter: str | None = _option(_DELIMITED)
    """The character between cells, or "tab"."""
    decimal: str | None = _option(_GRIDS, (".", ","))
    """The decimal mark, "." or ",". The other one then separates thousands."""
    date_order: str | None = _option(_GRIDS, ("dmy", "mdy"))
    """dmy or mdy: how to read 01/02/2024."""
    ragged: str | None = _option(_DELIMITED, ("error", "pad", "skip"))
    """error, pad or skip: what to do with a row that is shorter or longer than the header."""
    header_row: int | None = _option(_GRIDS)
    """The line or row that holds the column names, from 1; 0 if there is none."""
    totals_row: str | None = _option(_GRIDS, ("skip", "keep"))
    """skip or keep: what to do with a last row of totals."""
    text_columns: Sequence[str] | None = _option(_GRIDS)
    """Columns to keep as text; "*" stands for all."""
    null_values: Sequence[str] | None = _option(_GRIDS)
    """Cell texts, such as NA, that mean null."""
    sheet: str | int | None = _option(("excel",))
    """A sheet's name, or its position from 1."""
    records_key: str | None = _option(("json",))
    """The key of a JSON object that holds the list of rows."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value, choices = getattr(self, each.name), each.metadata["choices"]
            if choices and value is not None and value not in choices:
                listed = ", ".join(f'"{choice}"' for choice in choices)
                raise ArgumentError(f"{each.name} must be one of {listed}, not {value!r}.")
        if self.encoding is not None:
            check_encoding(self.encoding)
        if (value := self.delimiter) in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        elif value is not None and (not isinstance(value, str) or len(value) != 1 or value in '"\r\n\0'):
            raise ArgumentError(
                f'delimiter must be "tab" or one character other than a quote or a line break, not {value!r}.'
            )
        if self.header_row is not None and not _is_count(self.header_row, least=0):
            message = f"header_row must be a line number from 1, or 0 for no header, not {self.header_row!r}."
            raise ArgumentError(message)
        if not (self.sheet is None or isinstance(self.sheet, str) or _is_count(self.sheet, least=1)):
            raise ArgumentError(f"sheet must be a sheet's name or its position from 1, not {self.sheet!r}.")
        if not isinstance(self.records_key, str | None):
            raise ArgumentError(f"records_key must be text, not {self.records_key!r}.")
        for option in ("text_columns", "null_values"):
            if (value := getattr(self, option)) is not None:
                items = [value] if isinstance(value, str) else value
                if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
                    raise ArgumentError(f"{option} must be a list of texts, not {value!r}.")
                object.__setattr__(self, option, tuple(items))

    def given(self) -> dict[str, str | int | list[str]]:
        """The options that are set, as plain values: `ReadOptions(**options.given()) == options`."""
        given = {option: value for option, value in vars(self).items() if value is not None}
        return {option: list(each) if isinstance(each, tuple) else each for option, each in given.items()}

    def check_format(self, name: str, format: str) -> None:
        """Refuse an option that the format would ignore."""
        for option in self.given():
            if format not in FORMATS_OF[option]:
                applies = f"{name}: {option} applies to {', '.join(FORMATS_OF[option])} files"
                raise ArgumentError(f"{applies}, and this one is read as {format}. Leave the option out.")

    def text_columns_among(self, name: str, columns: Sequence[str]) -> set[str]:
        """Those of a file's columns that `text_columns` names."""
        wanted = set(self.text_columns or ())
        if "*" in wanted:
            return set(columns)
        if missing := sorted(wanted.difference(columns)):
            hint = suggest(missing[0], columns)
            raise ArgumentError(f'{name}: text_columns names "{missing[0]}", which is not a column.{hint}')
        return wanted


FORMATS_OF = {each.name: each.metadata["formats"] for each in fields(ReadOptions)}
"""The formats to which each option applies."""


def _is_count(value: object, least: int) -> bool:
    return type(value) is int and value >= least
