"""One line of a comparison: what each side has in a cell, what it was made from, and the verdict on it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from tablevault.errors import NotFoundError
from tablevault.reads.explain.explanation import Explanation
from tablevault.vault import TableVault
from tablevault.web.contents import cell_data, text_of
from tablevault.web.evidence import Passage, evidence
from tablevault.web.highlight import Piece, highlighted
from tablevault.web.instances import InstanceView
from tablevault.web.labels import obstacle
from tablevault.web.pages import PageRequest, records

OF_A_CELL = ("changed", "failed", "renamed", "not computed")


@dataclass(frozen=True)
class Change:
    """A line of `diff`."""

    number: int
    column: str | None
    change: str
    key: list[Any]
    old: Any
    new: Any

    @classmethod
    def listed(cls, lines: pd.DataFrame) -> list["Change"]:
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
            self.change not in OF_A_CELL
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
class Answer:
    text: str | None
    error: str | None = None
    is_unasked: bool = False
    """A verdict stood in the cell when this side ran, so its builder was not called."""
    pieces: list[Piece] = field(default_factory=list)


@dataclass(frozen=True)
class CellChange:
    answers: dict[str, Answer]
    passages: list[Passage]
    cell: dict[str, Any] | None
    """The cell in the latest instance, if a verdict can be given on it."""


def describe(
    visit: PageRequest, change: Change, old: InstanceView, new: InstanceView, latest: InstanceView
) -> CellChange | None:
    if change.change not in OF_A_CELL or change.column is None:
        return None
    tv, answers = visit.tv, {}
    for name, side, value in (("old", old, change.old), ("new", new, change.new)):
        answer = answers[name] = Answer(text_of(tv, side.column(change.column), value))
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
                return CellChange(answers, evidence(visit, latest, cell), cell_data(tv, latest, cell))
    return CellChange(answers, evidence(visit, new, change.explain(tv, old, new, new, depth=1)), None)
