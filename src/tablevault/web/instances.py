"""An instance as the pages need it."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from tablevault.errors import NotFoundError, suggest
from tablevault.vault import TableVault
from tablevault.web.pages import PageRequest, records

_NUMBERS = ("int", "uint", "float", "double", "decimal")
_PICKER_SIZE = 500


@dataclass(frozen=True)
class GridColumn:
    """One column of the instance that a page shows."""

    name: str
    type: str
    digest: str = field(compare=False)
    """A hash of its cells."""
    alias: str | None = field(compare=False)
    """Its name in SQL, set only if the table's column names clash with each other or with `_row` there."""

    @property
    def is_number(self) -> bool:
        return self.type.startswith(_NUMBERS)

    @property
    def is_artifact(self) -> bool:
        return self.type == "artifact_string"

    @property
    def is_vector(self) -> bool:
        return self.type.startswith("vector")

    @property
    def is_nested(self) -> bool:
        return self.type.startswith(("list", "struct", "vector", "json"))


@dataclass(frozen=True)
class InstanceView:
    """The instance that a page shows. It never changes, so results computed from it may be cached."""

    table: str
    id: str
    version: str
    rows: int
    columns: tuple[GridColumn, ...]
    key: tuple[str, ...]
    operation: str
    origin: str | None
    edited: bool
    unedited: str | None
    is_partial: bool

    @classmethod
    def load(cls, tv: TableVault, table: str, instance_id: str) -> "InstanceView":
        facts = tv.get_descriptions(table, instance_id)
        schema = facts["schema"]
        has_clash = len({"_row", *(each["name"].lower() for each in schema)}) <= len(schema)
        return cls(
            table=tv.get_descriptions(table)["name"],
            id=facts["id"],
            version=facts["version"],
            rows=facts["rows"],
            columns=tuple(
                GridColumn(each["name"], each["type"], each["digest"], f"c{number}" if has_clash else None)
                for number, each in enumerate(schema)
            ),
            key=tuple(facts["primary_key"]),
            operation=facts["operation"],
            origin=facts["origin"],
            edited=facts["edited"],
            unedited=facts.get("unedited"),
            is_partial=facts["status"] == "partial",
        )

    @classmethod
    def from_request(cls, visit: PageRequest) -> "InstanceView":
        table = visit.text("table")
        return cls.load(visit.tv, table, visit.given.get("instance") or latest_id(visit.tv, table))

    def column(self, name: str) -> GridColumn:
        for column in self.columns:
            if column.name == name:
                return column
        names = [column.name for column in self.columns]
        raise NotFoundError(f'table "{self.table}" has no column "{name}".{suggest(name, names)}')

    def key_at(self, tv: TableVault, row: int) -> Any:
        """A row's key, as `explain` and `correct` take it."""
        if not 0 <= row < self.rows:
            raise NotFoundError(f'table "{self.table}" has {self.rows:,} rows, so there is no row {row:,}')
        if not self.key:
            return row
        cells = records(tv.get_dataframe(self.table, self.id, columns=self.key, rows=[row]))[0]
        return self.key_of(tv, cells, self.key)

    def key_of(self, tv: TableVault, cells: dict[str, Any], order: tuple[str, ...]) -> Any:
        """The key of a row with these cells. Reads give an artifact's path, but a key holds its name."""
        parts = [
            Path(cells[name]).relative_to(tv.get_artifact_folder(self.table, self.id)).as_posix()
            if self.column(name).is_artifact
            else cells[name]
            for name in order
        ]
        return parts[0] if len(parts) == 1 else tuple(parts)


def latest_id(tv: TableVault, table: str) -> str:
    """The instance that readers get."""
    if not tv.get_table_instances(table):
        raise NotFoundError(f'table "{table}" has no instance yet. Execute or write its draft to make one.')
    return str(tv.get_dataframe(table, columns=[], rows=0).attrs["instance_id"])


def picker_choices(tv: TableVault, table: str, *wanted: str) -> list[dict[str, Any]]:
    """The newest instances and the wanted ones, newest first."""
    ids = tv.get_table_instances(table)[::-1]
    listed = [each for place, each in enumerate(ids) if place < _PICKER_SIZE or each in wanted]
    return [_choice(tv, table, each) for each in listed]


@lru_cache(maxsize=4 * _PICKER_SIZE)
def _choice(tv: TableVault, table: str, instance_id: str) -> dict[str, Any]:
    facts = tv.get_descriptions(table, instance_id)
    return {name: facts[name] for name in ("id", "version", "created", "author", "edited")}
