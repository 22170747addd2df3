"""The options for reading a table file whose format or layout is ambiguous."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from tablevault.errors import ArgumentError, suggest
from tablevault.formats.decoding import check_encoding

_DELIMITED = ("csv", "tsv")
_GRIDS = (*_DELIMITED, "excel")
_JSON = ("json", "jsonl")
FORMATS = (*_GRIDS, *_JSON, "parquet")

_CHOICES = {
    "format": FORMATS,
    "decimal": (".", ","),
    "date_order": ("dmy", "mdy"),
    "ragged": ("error", "pad", "skip"),
}
_APPLIES_TO = {
    "format": FORMATS,
    "encoding": (*_DELIMITED, *_JSON),
    "delimiter": _DELIMITED,
    "decimal": _GRIDS,
    "date_order": _GRIDS,
    "ragged": _DELIMITED,
    "header_row": _GRIDS,
    "text_columns": _GRIDS,
    "null_values": _GRIDS,
    "sheet": ("excel",),
    "records_key": ("json",),
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a table file. `None` means detect it from the file; a bad value raises `ArgumentError`."""

    format: str | None = None
    """csv, tsv, excel, json, jsonl or parquet, where the suffix does not say."""
    encoding: str | None = None
    """The text encoding, such as cp1251. A byte-order mark overrides it."""
    delimiter: str | None = None
    """The character between cells, or "tab"."""
    decimal: str | None = None
    """The decimal mark, "." or ",". The other one then separates thousands."""
    date_order: str | None = None
    """dmy or mdy: how to read 01/02/2024."""
    ragged: str | None = None
    """error, pad or skip: what to do with a row that is shorter or longer than the header."""
    header_row: int | None = None
    """The line or row that holds the column names, from 1; 0 if there is none."""
    text_columns: Sequence[str] | None = None
    """Columns to keep as text; "*" stands for all."""
    null_values: Sequence[str] | None = None
    """Cell texts, such as NA, that mean null."""
    sheet: str | int | None = None
    """A sheet's name, or its position from 1."""
    records_key: str | None = None
    """The key of a JSON object that holds the list of rows."""

    def __post_init__(self) -> None:
        for option, choices in _CHOICES.items():
            value = getattr(self, option)
            if value is not None and value not in choices:
                listed = ", ".join(f'"{choice}"' for choice in choices)
                raise ArgumentError(f"{option} must be one of {listed}, not {value!r}.")
        if self.encoding is not None:
            check_encoding(self.encoding)
        if self.delimiter is not None:
            object.__setattr__(self, "delimiter", _delimiter(self.delimiter))
        if self.header_row is not None and not _is_count(self.header_row, least=0):
            raise ArgumentError(
                f"header_row must be a line number from 1, or 0 for no header, not {self.header_row!r}."
            )
        if not (self.sheet is None or isinstance(self.sheet, str) or _is_count(self.sheet, least=1)):
            raise ArgumentError(f"sheet must be a sheet's name or its position from 1, not {self.sheet!r}.")
        if not isinstance(self.records_key, str | None):
            raise ArgumentError(f"records_key must be text, not {self.records_key!r}.")
        for option in ("text_columns", "null_values"):
            if (value := getattr(self, option)) is not None:
                object.__setattr__(self, option, _texts(option, value))

    def given(self) -> dict[str, str | int | list[str]]:
        """The options that are set, as plain values: `ReadOptions(**options.given()) == options`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            option: list(value) if isinstance(value, tuple) else value
            for option, value in values.items()
            if value is not None
        }

    def check_format(self, name: str, format: str) -> None:
        """Refuse an option that the format would ignore."""
        for option in self.given():
            if format not in _APPLIES_TO[option]:
                raise ArgumentError(
                    f"{name}: {option} applies to {', '.join(_APPLIES_TO[option])} files, "
                    f"and this one is read as {format}. Leave the option out."
                )

    def text_columns_among(self, name: str, columns: Sequence[str]) -> set[str]:
        """Those of a file's columns that `text_columns` names."""
        wanted = set(self.text_columns or ())
        if "*" in wanted:
            return set(columns)
        if missing := sorted(wanted.difference(columns)):
            raise ArgumentError(
                f'{name}: text_columns names "{missing[0]}", which is not a column.'
                + suggest(missing[0], columns)
            )
        return wanted


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _delimiter(value: object) -> str:
    if value in ("tab", "\\t"):
        return "\t"
    if not isinstance(value, str) or len(value) != 1 or value in '"\r\n\0':
        raise ArgumentError(
            f'delimiter must be "tab" or one character other than a quote or a line break, not {value!r}.'
        )
    return value


def _texts(option: str, value: object) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"{option} must be a list of texts, not {value!r}.")
    return tuple(items)
