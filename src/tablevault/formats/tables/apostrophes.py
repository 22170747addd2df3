"""The apostrophe that keeps a spreadsheet from running a CSV file's text: add it, and take it off again."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from tablevault.formats.tables.parsing import Column

# Text that begins with apostrophes gains one more, so that taking one off always gives the original.
FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_GUARDED = re.compile(f"\"'{FORMULA.pattern}")
_CELL = re.compile(r'"((?:[^"]++|"")*+)"|[^,\r\n]+')
_NEGATIVE_NUMBER = re.compile(r"-[0-9][0-9.eE+-]*")
_NEEDLESSLY_QUOTED = re.compile(r'"\w+(?: \w+)*"')


def has_added_apostrophes(text: str) -> bool:
    """Whether a CSV file is written as `export` writes one, so that its leading apostrophes are not data.

    There, all text that looks like a formula has an apostrophe and quotes, and plain names have no quotes.
    """
    if not _GUARDED.search(text) or _NEEDLESSLY_QUOTED.match(text):
        return False
    return all(
        _GUARDED.match(cell[0]) or _NEGATIVE_NUMBER.fullmatch(cell[0])
        for cell in _CELL.finditer(text)
        if FORMULA.match(cell[0] if cell[1] is None else cell[1])
    )


def without_apostrophes(columns: Mapping[str, Column]) -> dict[str, Column]:
    def restored(cells: Column) -> Column:
        if (
            isinstance(cells, list)
            or cells.type != pa.string()
            or not pc.any(pc.starts_with(cells, "'")).as_py()
        ):
            return cells
        return pa.array([cell and _original(cell) for cell in cells.to_pylist()], pa.string())

    return {_original(name): restored(cells) for name, cells in columns.items()}


def _original(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text
