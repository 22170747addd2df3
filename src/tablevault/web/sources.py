"""The columns of the tables that an instance was made from, to show beside its own by key."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from tablevault.errors import NotFoundError
from tablevault.vault import TableVault
from tablevault.web.contents import texts
from tablevault.web.filters import among
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.sqltext import cell_sql, table_sql


@dataclass(frozen=True)
class SourceColumn:
    source: InstanceView
    """The instance that was read, which need not be its table's latest."""
    column: GridColumn

    @property
    def name(self) -> str:
        return f"{self.source.table}.{self.column.name}"

    def cells(
        self, tv: TableVault, shown: InstanceView, rows: list[int]
    ) -> list[tuple[int | None, str | None]]:
        """For each of some rows of `shown`: the source's row with that key, if any, and its text."""
        places = _places(tv, shown, self.source, tuple(rows))
        found = sorted(set(places.values()))
        by_row = dict(zip(found, texts(tv, self.source, [self.column], found)[self.column.name], strict=True))
        return [(places[row], by_row[places[row]]) if row in places else (None, None) for row in rows]


def source_columns(tv: TableVault, shown: InstanceView) -> dict[str, SourceColumn]:
    """Those of the sources whose key is part of this table's, so that a row has at most one row in each."""
    read = {
        (edge["table"], edge["instance_id"]): None
        for edge in shown.facts["lineage"]
        if edge.get("instance_id") and edge.get("table_id") != shown.table_id
    }
    found = []
    for table, instance_id in read:
        with suppress(NotFoundError):  # it was deleted
            source = InstanceView.load(tv, table, instance_id)
            tv.get_arrow(source.table, source.id, columns=[], rows=0)
            if source.key and set(source.key) <= set(shown.key):
                found += [
                    SourceColumn(source, each) for each in source.columns if each.name not in source.key
                ]
    return {each.name: each for each in found}


@lru_cache(maxsize=8)
def _places(
    tv: TableVault, shown: InstanceView, source: InstanceView, rows: tuple[int, ...]
) -> dict[int, int]:
    if shown.has_rows_of(source):
        return {row: row for row in rows}

    def keyed(view: InstanceView) -> str:
        parts = (
            f"CAST({cell_sql(view.column(name))} AS VARCHAR) AS k{at}" for at, name in enumerate(source.key)
        )
        return f"SELECT _row AS place, {', '.join(parts)} FROM {table_sql(view)}"

    wanted, key = among(list(rows)), ", ".join(f"k{at}" for at in range(len(source.key)))
    found = tv.sql(
        f"SELECT own.place, other.place FROM ({keyed(shown)} WHERE {wanted.text}) AS own "
        f"JOIN ({keyed(source)}) AS other USING ({key})",
        parameters=wanted.parameters,
    )
    return dict(found.to_numpy().tolist())
