"""Which cells of an instance are in the states that the page sets apart."""

from functools import lru_cache

import pandas as pd

from tablevault.store import marks as stored_marks
from tablevault.vault import TableVault
from tablevault.web.instances import GridColumn, InstanceView

STATES = {name: state for name, state in stored_marks.STATES.items() if state.tone}
CHECKED = tuple(name for name, state in STATES.items() if state.holds)


def stylesheet() -> str:
    """Colour alone does not reach everyone, so each state has a sign too."""
    return "".join(
        f".{name} {{ --tone: var(--{each.tone}); --tone-soft: var(--{each.tone}-soft, var(--sunken)); "
        f'--sign: "{each.sign} "; }}\n'
        for name, each in STATES.items()
    )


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
