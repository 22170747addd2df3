"""What was spent, broken down in several ways. Each way adds up to the same total, to the last digit."""

from collections import defaultdict
from dataclasses import dataclass

from starlette.responses import Response

from tablevault.values.text import money
from tablevault.vault import TableVault
from tablevault.web.display import rounded_to_add_up
from tablevault.web.pages import PageRequest, records

_WAYS = {
    "table": '"table"',
    "version": "\"table\" || ' (' || version || ')'",
    "column": "\"table\" || '.' || array_to_string(\"columns\", ', ')",
    "model": "coalesce(model, 'no model')",
    "author": "root_author",
}
_MOST_PARTS = 12


@dataclass(frozen=True)
class Part:
    name: str
    cost: str
    share: float
    unpriced: int


@dataclass(frozen=True)
class Spend:
    total: str
    unpriced: int
    """Calls at an unknown price, which the total leaves out."""
    ways: dict[str, list[Part]]


def show(visit: PageRequest) -> Response:
    return visit.render("spend.html", spend=spend_of(visit.tv))


def spend_of(tv: TableVault) -> Spend:
    """From one reading of the ledger, which has the calls of unfinished runs too."""
    names = ", ".join(f"coalesce({text}, 'unknown') AS by_{way}" for way, text in _WAYS.items())
    groups = records(
        tv.sql(
            f"SELECT {names}, coalesce(sum(cost), 0) AS known, count(*) FILTER (unpriced) AS unknown "
            "FROM _calls WHERE cost <> 0 OR unpriced GROUP BY ALL"
        )
    )
    total, ways = sum(each["known"] for each in groups), {}
    for way in _WAYS if groups else ():
        sums: dict[str, tuple[float, int]] = defaultdict(lambda: (0.0, 0))
        for each in groups:
            cost, unpriced = sums[each[f"by_{way}"]]
            sums[each[f"by_{way}"]] = cost + each["known"], unpriced + each["unknown"]
        ways[way] = _parts(sums, total)
    return Spend(money(total), sum(each["unknown"] for each in groups), ways)


def _parts(sums: dict[str, tuple[float, int]], total: float) -> list[Part]:
    listed = sorted(((name, *each) for name, each in sums.items()), key=lambda each: (-each[1], each[0]))
    if len(rest := listed[_MOST_PARTS - 1 :]) > 1:
        others = (f"{len(rest):,} others", sum(each[1] for each in rest), sum(each[2] for each in rest))
        listed = [*listed[: _MOST_PARTS - 1], others]
    texts = rounded_to_add_up([cost for _, cost, _ in listed], total)
    return [
        Part(name, text, cost / total if total else 0, unpriced)
        for (name, cost, unpriced), text in zip(listed, texts, strict=True)
    ]
