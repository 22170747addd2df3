"""An instance as the pages need it: its columns, keys and cell states, and how it was made."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pandas as pd

from tablevault.display.rendering import records
from tablevault.errors import NotFoundError, suggest
from tablevault.reads.explain.explanation import Explanation
from tablevault.vault import TableVault
from tablevault.web.pages import STATES, PageRequest, editable, plainly

_NUMBERS = ("int", "uint", "float", "double", "decimal")
_PICKER_SIZE, _EDITS_LISTED = 500, 10
WIDTH = 20
"""How many cells of each reference are shown at first."""


class NoInstanceError(NotFoundError):
    """The table exists, and has nothing to show yet."""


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

    tv: TableVault = field(repr=False)
    table: str
    table_id: str
    id: str
    sequence: int
    version: str
    rows: int
    columns: tuple[GridColumn, ...]
    key: tuple[str, ...]
    built: str
    """The executed or written instance that this one is an edit of, or else itself."""
    is_rejected: bool
    facts: dict[str, Any] = field(compare=False, repr=False)

    @classmethod
    def load(cls, tv: TableVault, table: str, instance_id: str | None = None) -> "InstanceView":
        """By default the instance that readers get, or the last if all were rejected."""
        facts = tv.get_descriptions(table, instance_id or _latest_id(tv, table))
        schema, built = facts["schema"], facts
        while built["edited"] and built["origin"]:
            built = tv.get_descriptions(table, built.get("unedited") or built["origin"])
        has_clash = len({"_row", *(each["name"].lower() for each in schema)}) <= len(schema)
        return cls(
            tv=tv,
            table=tv.get_descriptions(table)["name"],
            **{name: facts[name] for name in ("table_id", "id", "sequence", "version", "rows")},
            columns=tuple(
                GridColumn(each["name"], each["type"], each["digest"], f"c{number}" if has_clash else None)
                for number, each in enumerate(schema)
            ),
            key=tuple(facts["primary_key"]),
            built=built["id"],
            is_rejected=bool(facts.get("aside") and facts.get("failed_checks")),
            facts=facts,
        )

    @classmethod
    def from_request(cls, visit: PageRequest) -> "InstanceView":
        return cls.load(visit.tv, visit.text("table"), visit.given.get("instance"))

    def has_rows_of(self, other: "InstanceView") -> bool:
        """Whether each position holds the same row in both."""
        keys = ([each.column(name).digest for name in each.key] for each in (self, other))
        return self.id == other.id or (bool(self.key) and next(keys) == next(keys))

    def builder_of(self, column: GridColumn) -> dict[str, Any] | None:
        name = self.facts["schema"][self.columns.index(column)].get("builder")
        return next((each for each in self.facts["builders"] if each["name"] == name), None)

    def column(self, name: str) -> GridColumn:
        for column in self.columns:
            if column.name == name:
                return column
        names = [column.name for column in self.columns]
        raise NotFoundError(f'table "{self.table}" has no column "{name}".{suggest(name, names)}')

    def key_at(self, row: int) -> Any:
        """A row's key, as `explain` and `correct` take it."""
        if not 0 <= row < self.rows:
            raise NotFoundError(f'table "{self.table}" has {self.rows:,} rows, so there is no row {row:,}')
        if not self.key:
            return row
        cells = records(self.tv.get_dataframe(self.table, self.id, columns=self.key, rows=[row]))[0]
        return self.key_of(cells, self.key)

    def key_of(self, cells: dict[str, Any], order: tuple[str, ...]) -> Any:
        """The key of a row with these cells. Reads give an artifact's path, but a key holds its name."""
        artifacts = {name for name in order if self.column(name).is_artifact}
        parts = [plainly(self.tv, cells[name]) if name in artifacts else cells[name] for name in order]
        return parts[0] if len(parts) == 1 else tuple(parts)

    def explain(self, key: Any, column: str, depth: int = 1, width: int = WIDTH) -> Explanation:
        return self.tv.explain(self.table, key, column, self.id, depth=depth, width=width)

    def text_of(self, column: GridColumn, value: Any) -> str | None:
        if value is None:
            return None
        return plainly(self.tv, value) if column.is_artifact else editable(value, column.is_nested)

    @property
    def place(self) -> dict[str, Any]:
        """What the page's script needs to know of the instance that a cell was seen in."""
        failing = list(self.facts.get("failed_checks", ()))
        return {"table": self.table, "instance": self.id, "sequence": self.sequence, "failedChecks": failing}

    def rows_in(self, states: tuple[str, ...], column: GridColumn | None = None) -> list[int]:
        """In order. With no column, the rows in which any cell is in one of the states."""
        found = _marks(self)
        found = found[found["state"].isin(states)]
        if column is not None:
            found = found[found["column"] == column.name]
        return list(found["row"].unique().tolist())

    def state_counts(self) -> dict[str, dict[str, int]]:
        """For each column that has marked cells, how many are in each state."""
        sizes = _marks(self).groupby(["column", "state"]).size().to_dict()
        found = {
            each.name: {state: sizes[each.name, state] for state in STATES if (each.name, state) in sizes}
            for each in self.columns
        }
        return {name: states for name, states in found.items() if states}

    def states_at(self, rows: list[int]) -> dict[tuple[int, str], str]:
        found = _marks(self)
        return {(row, name): state for row, name, state in found[found["row"].isin(rows)].to_numpy().tolist()}


@lru_cache(maxsize=4)
def _marks(shown: InstanceView) -> pd.DataFrame:
    found = shown.tv.get_marks(shown.table, shown.id)
    return found.loc[found["state"].isin(STATES), ["row", "column", "state"]]


def _latest_id(tv: TableVault, table: str) -> str:
    if not (ids := tv.get_table_instances(table)):
        raise NoInstanceError(
            f'The table "{table}" has no instance yet, so there are no rows to show. Make one with ingest or '
            "build, or execute its draft. If a run has begun, Operations shows it. Then reload this page."
        )
    with suppress(NotFoundError):
        return str(tv.get_dataframe(table, columns=[], rows=0).attrs["instance_id"])
    return ids[-1]


def picker_choices(shown: InstanceView, *wanted: str) -> list[dict[str, Any]]:
    """Newest first. Each verdict makes an instance, so of those only the last few are listed."""
    found = shown.tv.get_dataframe("_instances").rename(columns={"instance_id": "id"})[::-1]
    found = found[(found["table_id"] == shown.table_id) & ~found["deleted"]]
    age = found.groupby(["version", "edited"]).cumcount()
    is_listed = age < found["edited"].map({True: _EDITS_LISTED, False: _PICKER_SIZE})
    found = found[is_listed | found["latest"] | found["id"].isin([shown.id, *wanted])]
    return records(found[["id", "version", "created", "author", "edited", "latest"]])
