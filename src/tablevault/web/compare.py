"""Two instances side by side: what changed in their builders, code and cells, and what each cost."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pandas as pd
from starlette.responses import RedirectResponse, Response

from tablevault.errors import NotFoundError
from tablevault.operations.running.process import Process
from tablevault.vault import TableVault
from tablevault.web.instances import InstanceView, latest_id, picker_choices
from tablevault.web.pages import PageRequest, Paging, records


@dataclass(frozen=True)
class Side:
    shown: InstanceView
    run: Process
    """The execution or write that made its cells. A correction makes no call, so it is passed over."""
    spent: float | None
    """USD spent on its version up to that run, which includes the calls of previews and stopped runs."""

    @classmethod
    def of(cls, tv: TableVault, shown: InstanceView) -> "Side":
        run = tv.get_process(_unedited(tv, shown).operation)
        spend = tv.sql(
            "SELECT CASE WHEN count(earlier.cost) = count(*) THEN sum(earlier.cost) END AS spent "
            "FROM _operations AS run JOIN _operations AS earlier USING (table_id, version) "
            "WHERE run.process_id = ? AND earlier.started <= run.ended",
            parameters=[run.id],
        )
        return cls(shown, run, records(spend)[0]["spent"])


@dataclass(frozen=True)
class Change:
    number: int
    column: str | None
    change: str
    key: list[Any]
    old: Any
    new: Any


def show(visit: PageRequest) -> Response:
    tv, table = visit.tv, visit.text("table")
    new = InstanceView.load(tv, table, visit.given.get("new") or latest_id(tv, table))
    old = InstanceView.load(tv, table, visit.given.get("old") or _before(tv, new))
    changes = found = _diff(tv, old, new)
    if "change" in visit.given:
        return _open_cell(visit, found, old, new)
    counts = changes["column"].value_counts(sort=False).to_dict()
    if "only" in visit.given:
        changes = changes[changes["column"] == visit.given["only"]]
    paging = Paging.nearest(visit.number("page", 1), len(changes))
    return visit.render(
        "compare.html",
        table=new.table,
        instances=picker_choices(tv, table, old.id, new.id),
        sides={"old": Side.of(tv, old), "new": Side.of(tv, new)},
        patches={
            f"{name}{suffix}": patch
            for kind, suffix in (("builders", ".yaml"), ("code", ".py"))
            for name, patch in found.attrs[kind].items()
        },
        counts=counts,
        paging=paging,
        changes=_changes(changes.iloc[paging.start : paging.stop]),
    )


def _changes(lines: pd.DataFrame) -> list[Change]:
    # The values are taken as they are, since NaN is a value there and not a null.
    rest = records(lines.drop(columns=["old", "new"]))
    return [
        Change(number, each.pop("column"), each.pop("change"), list(each.values()), old, new)
        for number, each, old, new in zip(lines.index, rest, lines["old"], lines["new"], strict=True)
    ]


def _open_cell(visit: PageRequest, lines: pd.DataFrame, old: InstanceView, new: InstanceView) -> Response:
    """Go to a changed cell in the grid. Its position is found only now, since that takes a scan."""
    number, shown = visit.number("change"), old if visit.given.get("side") == "old" else new
    found = _changes(lines.iloc[number : number + 1])
    if (
        not found
        or found[0].change not in ("changed", "failed", "renamed")
        or (column := found[0].column) is None
    ):
        raise NotFoundError(f"change {number} of this comparison is not a cell")
    row = found[0].key[0]
    if new.key and set(old.key) == set(new.key):
        key = new.key_of(visit.tv, dict(zip(new.key, found[0].key, strict=True)), shown.key)
        row = visit.tv.explain(shown.table, key, column, shown.id, depth=0).row
    return RedirectResponse(visit.link("tables", shown.table, instance=shown.id, row=row, column=column), 303)


@lru_cache(maxsize=2)
def _diff(tv: TableVault, old: InstanceView, new: InstanceView) -> pd.DataFrame:
    return tv.diff(new.table, old.id, new.id)


def _unedited(tv: TableVault, shown: InstanceView) -> InstanceView:
    while shown.edited and shown.origin:
        shown = InstanceView.load(tv, shown.table, shown.unedited or shown.origin)
    return shown


def _before(tv: TableVault, new: InstanceView) -> str:
    """The instance before the run that made `new`, else the oldest. Each correction is an instance too."""
    ids, run = tv.get_table_instances(new.table), _unedited(tv, new).id
    if len(ids) < 2:
        raise NotFoundError(f'table "{new.table}" has just one instance, so there is nothing to compare yet.')
    return ids[max(0, ids.index(run) - 1)] if run in ids else ids[0]
