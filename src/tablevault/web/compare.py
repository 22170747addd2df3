"""Two instances side by side: their builders, answers and costs, which is right, and which readers get."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pandas as pd
from starlette.responses import JSONResponse, RedirectResponse, Response

from tablevault.errors import NotFoundError
from tablevault.reads.explain.explanation import Explanation
from tablevault.reads.processes import Process
from tablevault.vault import TableVault
from tablevault.web.cells import Passage, cell_data, evidence, text_of
from tablevault.web.highlight import Piece, highlighted
from tablevault.web.instances import InstanceView, picker_choices
from tablevault.web.labels import obstacle
from tablevault.web.pages import PageRequest, Paging, cost_text, records, rounded_to_add_up
from tablevault.writes.running.score import CHANCE

_CELL_CHANGES = ("changed", "failed", "renamed", "not computed")


@dataclass(frozen=True)
class DiffLine:
    """A row of the dataframe that `diff` gives."""

    number: int
    column: str | None
    change: str
    key: list[Any]
    old: Any
    new: Any

    @classmethod
    def listed(cls, lines: pd.DataFrame) -> list["DiffLine"]:
        # The values are taken as they are, since NaN is a value there and not a null.
        rest = records(lines.drop(columns=["old", "new"]))
        return [
            cls(number, each.pop("column"), each.pop("change"), list(each.values()), old, new)
            for number, each, old, new in zip(lines.index, rest, lines["old"], lines["new"], strict=True)
        ]

    def explain(
        self, tv: TableVault, old: InstanceView, new: InstanceView, shown: InstanceView, depth: int = 0
    ) -> Explanation:
        """Its cell in `shown`. Raises `NotFoundError` if that has no such cell."""
        is_keyed = bool(new.key) and set(old.key) == set(new.key)
        if (
            self.change not in _CELL_CHANGES
            or self.column is None
            or (is_keyed and set(shown.key) != set(new.key))
        ):
            raise NotFoundError(f"change {self.number} of this comparison is not a cell")
        if not is_keyed:
            key = shown.key_at(tv, self.key[0])
        else:
            key = new.key_of(tv, dict(zip(new.key, self.key, strict=True)), shown.key)
        return tv.explain(shown.table, key, self.column, shown.id, depth=depth)


@dataclass
class SideAnswer:
    text: str | None
    error: str | None = None
    is_unasked: bool = False
    """A verdict stood in the cell when this side ran, so its builder was not called."""
    pieces: list[Piece] = field(default_factory=list)


@dataclass(frozen=True)
class ComparedCell:
    answers: dict[str, SideAnswer]
    passages: list[Passage]
    cell: dict[str, Any] | None
    """The cell in the latest instance, if a verdict can be given on it."""


def _compared(
    visit: PageRequest, change: DiffLine, old: InstanceView, new: InstanceView, latest: InstanceView
) -> ComparedCell | None:
    if change.change not in _CELL_CHANGES or change.column is None:
        return None
    tv, answers = visit.tv, {}
    for name, side, value in (("old", old, change.old), ("new", new, change.new)):
        answer = answers[name] = SideAnswer(text_of(tv, side.column(change.column), value))
        if value is None:  # a null, a failure, or no answer at all
            cell = change.explain(tv, old, new, side)
            call, is_own = cell.call, "corrections" not in visit.given
            has_failed = call and len(call.errors) == call.attempts
            answer.error = cell.error or (call.errors[-1] if call and has_failed and is_own else None)
            answer.is_unasked = change.change == "not computed" and call is None and not answer.error
    answers["old"].pieces, answers["new"].pieces = highlighted(
        *(each.text or "" for each in answers.values())
    )
    if set(old.key) == set(new.key):
        with suppress(NotFoundError):  # its row or its column has gone since
            if not obstacle(latest, latest.column(change.column)):
                cell = change.explain(tv, old, new, latest, depth=1)
                return ComparedCell(answers, evidence(visit, latest, cell), cell_data(tv, latest, cell))
    return ComparedCell(answers, evidence(visit, new, change.explain(tv, old, new, new, depth=1)), None)


_PAGE_SIZE = 25


@dataclass(frozen=True)
class ComparedInstance:
    shown: InstanceView
    run: Process
    """The execution or write that made its cells. A correction makes no call, so it is passed over."""
    spent: float | None
    """USD spent on its version up to that run, which includes the calls of previews and stopped runs."""
    costs: list[dict[str, Any]]
    """Of the calls behind each column, reused ones included."""
    is_newest: bool
    """Its version has not been built again, so promoting that gives readers these answers."""

    @classmethod
    def of(cls, tv: TableVault, shown: InstanceView) -> "ComparedInstance":
        run = tv.get_process(tv.get_descriptions(shown.table, shown.built)["operation"])
        spend = tv.sql(
            "SELECT CASE WHEN count(earlier.cost) = count(*) THEN sum(earlier.cost) END AS spent "
            "FROM _operations AS run JOIN _operations AS earlier USING (table_id, version) "
            "WHERE run.process_id = ? AND earlier.started <= run.ended",
            parameters=[run.id],
        )
        indexes = {each["name"] for each in shown.facts["builders"] if each.get("index")}
        costs = [each for each in _costs(tv, shown) if each["builder"] not in indexes or each["cost"] != 0]
        newest = InstanceView.load(tv, shown.table, tv.get_table_instances(shown.table, shown.version)[-1])
        return cls(shown, run, records(spend)[0]["spent"], costs, newest.built == shown.built)

    @property
    def cost(self) -> float | None:
        costs = [each["cost"] for each in self.costs]
        return None if None in costs else sum(costs, 0.0)

    @property
    def cost_texts(self) -> list[str]:
        costs = [each["cost"] for each in self.costs]
        return list(map(cost_text, costs)) if self.cost is None else rounded_to_add_up(costs, self.cost)


def show(visit: PageRequest) -> Response:
    tv, (old, new, latest) = visit.tv, _instances(visit)
    changes = found = _diff(tv, old, new, "corrections" in visit.given)
    if "change" in visit.given:
        return _open_cell(visit, found, old, new)
    if "only" in visit.given:
        changes = changes[changes["column"] == visit.given["only"]]
    paging = Paging.nearest(visit.number("page", 1), len(changes), _PAGE_SIZE)
    lines = DiffLine.listed(changes.iloc[paging.start : paging.stop])
    return visit.pinned(old=old.id, new=new.id).render(
        "compare.html",
        **_paired(tv, found, old, new, latest),
        latest=latest,
        current=tv.get_descriptions(new.table).get("current"),
        instances=picker_choices(tv, new, old.id),
        sides={"old": ComparedInstance.of(tv, old), "new": ComparedInstance.of(tv, new)},
        patches={
            f"{name}{suffix}": patch
            for kind, suffix in (("builders", ".yaml"), ("code", ".py"))
            for name, patch in found.attrs[kind].items()
        },
        counts=found["column"].value_counts(sort=False).to_dict(),
        paging=paging,
        changes=[(each, _compared(visit, each, old, new, latest)) for each in lines],
    )


def show_paired(visit: PageRequest) -> Response:
    old, new, latest = _instances(visit)
    found = _diff(visit.tv, old, new, "corrections" in visit.given)
    return visit.render("paired.html", **_paired(visit.tv, found, old, new, latest))


def promote(visit: PageRequest) -> Response:
    return JSONResponse({"process_id": visit.tv.promote(visit.text("table"), visit.text("version"))})


def _instances(visit: PageRequest) -> tuple[InstanceView, InstanceView, InstanceView]:
    tv, table = visit.tv, visit.text("table")
    latest = InstanceView.load(tv, table)
    new = InstanceView.load(tv, table, visit.given.get("new") or latest.id)
    return InstanceView.load(tv, table, visit.given.get("old") or _rival(tv, new)), new, latest


def _paired(
    tv: TableVault, lines: pd.DataFrame, old: InstanceView, new: InstanceView, latest: InstanceView
) -> dict[str, Any]:
    """For each column that differs: how the verdicts so far fall between the two sides."""
    results = {}
    for name, changes in lines.groupby("column", sort=False)["change"]:
        with suppress(NotFoundError):  # one of the three lacks the column
            if (
                old.built != new.built
                and old.key == new.key == latest.key
                and not obstacle(latest, latest.column(name))
            ):
                figures = tv.get_verdicts(new.table, name, new.id, against=old.id).attrs
                unasked = int((changes == "not computed").sum())
                results[name] = {
                    **figures,
                    "differ": len(changes) - unasked,
                    "unasked": unasked,
                    "waiting": _waiting(tv, latest, str(name)),
                    "is_clear": figures["p_value"] < CHANCE,
                }
    is_by_version = old.version != new.version
    names = {"old": old.version if is_by_version else "Old", "new": new.version if is_by_version else "New"}
    return {"table": new.table, "results": results, "names": names, "latest_version": latest.version}


def _waiting(tv: TableVault, latest: InstanceView, column: str) -> int:
    """How many verdicts stand but are not in the latest instance, as after another version is promoted."""
    found = tv.sql(
        "SELECT count(*) FROM _corrections WHERE table_id = ? AND \"column\" = ? AND state = 'waiting'",
        parameters=[latest.table_id, column],
    )
    return int(found.iloc[0, 0])


def _open_cell(visit: PageRequest, lines: pd.DataFrame, old: InstanceView, new: InstanceView) -> Response:
    """Go to a changed cell in the grid. Its position is found only now, since that takes a scan."""
    number, shown = visit.number("change"), old if visit.given.get("side") == "old" else new
    if not (found := DiffLine.listed(lines.iloc[number : number + 1])):
        raise NotFoundError(f"this comparison has no change {number}")
    cell = found[0].explain(visit.tv, old, new, shown)
    return RedirectResponse(
        visit.link("tables", shown.table, instance=shown.id, row=cell.row, column=cell.column), 303
    )


@lru_cache(maxsize=2)
def _diff(tv: TableVault, old: InstanceView, new: InstanceView, corrections: bool) -> pd.DataFrame:
    return tv.diff(new.table, old.id, new.id, corrections=corrections)


@lru_cache(maxsize=8)
def _costs(tv: TableVault, shown: InstanceView) -> list[dict[str, Any]]:
    return records(tv.get_costs(shown.table, shown.id))


def _rival(tv: TableVault, new: InstanceView) -> str:
    """The instance before the run that made `new`, else the last of another run, else the oldest."""
    ids = tv.get_table_instances(new.table)
    if len(ids) < 2:
        raise NotFoundError(f'table "{new.table}" has just one instance, so there is nothing to compare yet.')
    if new.built in ids[1:]:
        return ids[ids.index(new.built) - 1]
    others = (each for each in picker_choices(tv, new) if not each["edited"] and each["id"] != new.built)
    return str(next(others, {"id": ids[0]})["id"])
