"""Read the short file that describes a table as `build` does: its rows, and its columns by name."""

from dataclasses import dataclass, fields
from typing import Any

from tablevault.errors import suggest
from tablevault.formats.yaml_file import BuilderFile
from tablevault.writes.build.rows import LIMITS, RowOptions, is_query

OPTIONS = tuple(each.name for each in fields(RowOptions))


@dataclass(frozen=True)
class ShortFile:
    file: BuilderFile
    options: dict[str, Any]
    """Those of `RowOptions` that it gives."""
    columns: dict[str | tuple[str, ...], Any] | None


def _is_column(value: Any) -> bool:
    return (
        "builder_type" in value
        if isinstance(value, dict)
        else isinstance(value, str) and value.lstrip().startswith("<<")
    )


def has_columns(file: BuilderFile) -> bool:
    """Whether it is a short file, and not one builder or some other YAML."""
    nested = file.fields.get("columns")
    values = [*file.fields.values(), *(nested.values() if isinstance(nested, dict) else ())]
    return (
        "builder_type" not in file.fields
        and "changed_columns" not in file.fields
        and any(map(_is_column, values))
    )


def has_rows(file: BuilderFile) -> bool:
    rows = file.fields.get("rows")
    has_more = has_columns(file) or any(name in file.fields for name in OPTIONS[1:] if name not in LIMITS)
    return "builder_type" not in file.fields and isinstance(rows, str) and (has_more or is_query(rows))


def read_short_file(file: BuilderFile) -> ShortFile:
    """Columns stand at the top, beside `rows` and its options, or else under `columns`."""
    options, given = {}, dict[tuple[str, ...], Any]()
    for name, value in file.fields.items():
        if name in OPTIONS and not isinstance(value, dict) and not _is_column(value):
            options[name] = value
        elif name == "columns" and isinstance(value, dict) and not _is_column(value):
            given |= {("columns", inner): each for inner, each in value.items()}
        else:
            given[(name,)] = value
    columns: dict[str | tuple[str, ...], Any] = {}
    for place, value in given.items():
        name = place[-1]
        if not isinstance(value, dict) and not (isinstance(value, str) and "<<" in value):
            message = (
                f'"{name}" must be a column, with the fields of its builder below it or a reference to copy.'
            )
            raise file.error(message + suggest(name, OPTIONS), *place)
        made = value.get("changed_columns", name) if isinstance(value, dict) else name
        columns[tuple(map(str, made)) if isinstance(made, list) else str(made)] = value
    return ShortFile(file, options, columns if given or "columns" in file.fields else None)
