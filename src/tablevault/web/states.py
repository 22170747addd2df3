"""The states that set a cell apart. A line here gives a state its filter, its count and its queue."""

from dataclasses import dataclass
from functools import lru_cache

import pandas as pd

from tablevault.vault import TableVault
from tablevault.web.instances import GridColumn, InstanceView


@dataclass(frozen=True)
class ReviewState:
    """Its colour and its sign are in `static/states.css`."""

    is_checked: bool = False
    """An author's verdict holds in the cell."""
    has_queue: bool = False
    is_rare: bool = False
    """Its queue is offered only while it has rows."""


STATES = {
    "failed": ReviewState(has_queue=True),
    "corrected": ReviewState(is_checked=True),
    "confirmed": ReviewState(is_checked=True),
    "lapsed": ReviewState(has_queue=True),
    "conflict": ReviewState(is_checked=True, has_queue=True, is_rare=True),
    "predicted": ReviewState(has_queue=True, is_rare=True),
}
CHECKED = tuple(name for name, state in STATES.items() if state.is_checked)


@lru_cache(maxsize=4)
def marks(tv: TableVault, shown: InstanceView) -> pd.DataFrame:
    found = tv.get_marks(shown.table, shown.id)
    return found.loc[found["state"].isin(STATES), ["row", "column", "state"]]


def rows_in(
    tv: TableVault, shown: InstanceView, states: tuple[str, ...], column: GridColumn | None
) -> list[int]:
    """In order. With no column, the rows in which any cell is in one of the states."""
    found = marks(tv, shown)
    found = found[found["state"].isin(states)]
    rows: list[int] = (
        (found if column is None else found[found["column"] == column.name])["row"].unique().tolist()
    )
    return rows


def counts(tv: TableVault, shown: InstanceView) -> dict[str, dict[str, int]]:
    """For each column that has marked cells, how many are in each state."""
    sizes = marks(tv, shown).groupby(["column", "state"]).size().to_dict()
    found = {
        column.name: {state: sizes[column.name, state] for state in STATES if (column.name, state) in sizes}
        for column in shown.columns
    }
    return {name: states for name, states in found.items() if states}


def states_at(tv: TableVault, shown: InstanceView, rows: list[int]) -> dict[tuple[int, str], str]:
    found = marks(tv, shown)
    return {(row, name): state for row, name, state in found[found["row"].isin(rows)].to_numpy().tolist()}
