"""Two instances side by side: their builders, answers and costs, which is right, and which readers get."""

import re
from contextlib import suppress
from difflib import SequenceMatcher
from functools import lru_cache
from os.path import commonprefix
from typing import Any

import pandas as pd
from starlette.responses import JSONResponse, RedirectResponse, Response

from tablevault.display.rendering import cost_text, records
from tablevault.errors import NotFoundError
from tablevault.reads.explain.explanation import Explanation
from tablevault.values.records import Mutable, Record
from tablevault.web.cells import Passage, Piece, cell_data, evidence, is_answer, obstacle
from tablevault.web.instances import InstanceView, picker_choices
from tablevault.web.pages import PageRequest, Paging, rounded_to_add_up
from tablevault.writes.running.score import CHANCE

_CELL_CHANGES = ("changed", "failed", "renamed", "not computed")
_PAGE_SIZE = 25
_MOST_WORDS = 3000
_WAITING = "SELECT \"column\" FROM _corrections WHERE table_id = ? AND state = 'waiting'"


class DiffLine(Record, frozen=True):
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


class SideAnswer(Mutable):
    text: str | None
    error: str | None = None
    is_unasked: bool = False
    """A verdict stood in the cell when this side ran, so its builder was not called."""
    pieces: list[Piece] = []
    passages: list[Passage] = []
    """What it was made from, if that may not be what the latest instance read."""
    is_outdated: bool = False
    """A cell that it was made from is another in the latest instance, on which a verdict would be given."""


class _Comparison:
    """The two instances that a request names, their differences, and the latest, which takes verdicts."""

    def __init__(self, visit: PageRequest) -> None:
        tv, table = visit.tv, visit.text("table")
        self.visit, self.latest = visit, InstanceView.load(tv, table)
        self.new = InstanceView.load(tv, table, visit.given.get("new") or self.latest.id)
        self.old = InstanceView.load(tv, table, visit.given.get("old") or _rival(self.new))
        if "follow" in visit.given:  # to the verdicts that were given since the page was loaded
            self.old = _with_verdicts(self.old) if self.old.built != self.new.built else self.old
            self.new = _with_verdicts(self.new)
        # Where the builders' own answers are the same, only corrections can tell the two apart.
        wanted = visit.given.get("corrections")
        self.is_corrected = wanted != "0" if wanted else _diff(self.old, self.new, False).empty
        self.lines = _diff(self.old, self.new, self.is_corrected)

    def explain(self, line: DiffLine, shown: InstanceView, depth: int = 0) -> Explanation:
        """The line's cell in `shown`. Raises `NotFoundError` if that has no such cell."""
        names = self.new.key
        is_keyed = bool(names) and set(self.old.key) == set(names)
        has_other_key = is_keyed and set(shown.key) != set(names)
        if line.change not in _CELL_CHANGES or line.column is None or has_other_key:
            raise NotFoundError(f"change {line.number} of this comparison is not a cell")
        if is_keyed:
            key = self.new.key_of(dict(zip(names, line.key, strict=True)), shown.key)
        else:
            key = shown.key_at(line.key[0])
        return shown.explain(key, line.column, depth)

    def compared(self, line: DiffLine) -> dict[str, Any] | None:
        """Both answers, the evidence, and the cell in the latest instance if that can take a verdict."""
        if line.change not in _CELL_CHANGES or line.column is None:
            return None
        latest, answers = self.latest, {}
        for name, side, value in (("old", self.old, line.old), ("new", self.new, line.new)):
            answer = answers[name] = SideAnswer(side.text_of(side.column(line.column), value))
            if value is None:  # a null, a failure, or no answer at all
                cell = self.explain(line, side)
                call, is_own = cell.call, not self.is_corrected
                has_failed = call and len(call.errors) == call.attempts
                answer.error = cell.error or (call.errors[-1] if call and has_failed and is_own else None)
                answer.is_unasked = line.change == "not computed" and call is None and not answer.error
        old, new = answers.values()
        old.pieces, new.pieces = highlighted(old.text or "", new.text or "")
        judged, data = self.new, None
        if set(self.old.key) == set(self.new.key):
            with suppress(NotFoundError):  # its row or its column has gone since
                if not obstacle(latest, latest.column(line.column)):
                    judged, data = latest, cell_data(latest, self.explain(line, latest))
        passages = self.evidence(line, judged)
        for answer, side in ((old, self.old), (new, self.new)):
            if is_answer(side, line.column) and _inputs(side) != _inputs(judged):
                answer.passages = self.evidence(line, side)
                titles = {each.title for each in passages} & {each.title for each in answer.passages}
                answer.is_outdated = any(each.title in titles for each in {*passages} ^ {*answer.passages})
        return {"answers": answers, "passages": passages, "cell": data}

    def evidence(self, line: DiffLine, shown: InstanceView) -> list[Passage]:
        return evidence(self.visit, shown, self.explain(line, shown, depth=1))

    def paired(self) -> dict[str, Any]:
        """For each column that differs: how the verdicts so far fall between the two sides."""
        old, new, latest, results = self.old, self.new, self.latest, {}
        can_pair = old.built != new.built and old.key == new.key == latest.key
        # Verdicts that stand but are not in the latest instance, such as those given in another version.
        waiting = latest.tv.sql(_WAITING, parameters=[latest.table_id])["column"].tolist()
        for name, changes in self.lines.groupby("column", sort=False)["change"]:
            with suppress(NotFoundError):  # one of the three lacks the column
                if can_pair and not obstacle(latest, latest.column(name)):
                    figures = new.tv.get_verdicts(new.table, name, new.id, against=old.id).attrs
                    unasked = int((changes == "not computed").sum())
                    differ = len(changes) - unasked
                    results[name] = dict(figures, differ=differ, unasked=unasked, waiting=waiting.count(name))
        titles = ("Old", "New") if old.version == new.version else (old.version, new.version)
        names = {"old": titles[0], "new": titles[1]}
        return {"table": new.table, "results": results, "names": names, "latest": latest, "chance": CHANCE}

    def open_cell(self, number: int) -> Response:
        """Go to a changed cell in the grid. Its position is found only now, since that takes a scan."""
        shown = self.old if self.visit.given.get("side") == "old" else self.new
        if not (found := DiffLine.listed(self.lines.iloc[number : number + 1])):
            raise NotFoundError(f"this comparison has no change {number}")
        cell = self.explain(found[0], shown)
        link = self.visit.link("tables", shown.table, instance=shown.id, row=cell.row, column=cell.column)
        return RedirectResponse(link, 303)


def _side(shown: InstanceView) -> dict[str, Any]:
    """What one of the two instances cost, and whether it can be promoted."""
    tv = shown.tv
    # The execution or write that made its cells. A correction makes no call, so it is passed over.
    run = tv.get_process(tv.get_descriptions(shown.table, shown.built)["operation"])
    # USD spent on its version up to that run, which includes the calls of previews and stopped runs.
    spend = tv.sql(
        "SELECT CASE WHEN count(earlier.cost) = count(*) THEN sum(earlier.cost) END AS spent "
        "FROM _operations AS run JOIN _operations AS earlier USING (table_id, version) "
        "WHERE run.process_id = ? AND earlier.started <= run.ended",
        parameters=[run.id],
    )
    indexes = {each["name"] for each in shown.facts["builders"] if each.get("index")}
    # Of the calls behind each column, reused ones included.
    costs = [each for each in _costs(shown) if each["builder"] not in indexes or each["cost"] != 0]
    amounts = [each["cost"] for each in costs]
    total = None if None in amounts else sum(amounts, 0.0)
    texts = list(map(cost_text, amounts)) if total is None else rounded_to_add_up(amounts, total)
    # If its version has not been built again, promoting that gives readers these answers.
    is_newest = _newest(shown).built == shown.built
    paid = {"spent": records(spend)[0]["spent"], "costs": costs, "cost": total, "cost_texts": texts}
    return {"shown": shown, "run": run, "is_newest": is_newest, **paid}


def show(visit: PageRequest) -> Response:
    both = _Comparison(visit)
    if "change" in visit.given:
        return both.open_cell(visit.number("change"))
    old, new, changes = both.old, both.new, both.lines
    if "only" in visit.given:
        changes = changes[changes["column"] == visit.given["only"]]
    paging = Paging(visit.number("page", 1), len(changes), _PAGE_SIZE)
    pair = {"old": old, "new": new}
    visit = visit.without("follow", *pair)
    visit = visit.but(query=(*visit.query, ("old", old.id), ("new", new.id)))
    about = both.paired() | {"both": both, "instances": picker_choices(new, old.id)}
    sides = {name: _side(shown) for name, shown in pair.items()}
    listed = DiffLine.listed(changes.iloc[paging.start : paging.stop])
    return visit.render("compare.html", **about, sides=sides, paging=paging, changes=listed)


def show_paired(visit: PageRequest) -> Response:
    return visit.render("paired.html", **_Comparison(visit).paired())


def promote(visit: PageRequest) -> Response:
    return JSONResponse({"process_id": visit.tv.promote(visit.text("table"), visit.text("version"))})


@lru_cache(maxsize=2)
def _diff(old: InstanceView, new: InstanceView, corrections: bool) -> pd.DataFrame:
    return new.tv.diff(new.table, old.id, new.id, corrections=corrections)


@lru_cache(maxsize=8)
def _costs(shown: InstanceView) -> list[dict[str, Any]]:
    return records(shown.tv.get_costs(shown.table, shown.id))


def _inputs(shown: InstanceView) -> list[Any]:
    """Equal for two instances whose builders read the same cells."""
    return [(edge["reference"], edge["columns"]) for edge in shown.facts["lineage"]]


def _newest(shown: InstanceView) -> InstanceView:
    """The last instance of the same version."""
    ids = shown.tv.get_table_instances(shown.table, shown.version)
    return InstanceView.load(shown.tv, shown.table, ids[-1])


def _with_verdicts(shown: InstanceView) -> InstanceView:
    return newest if (newest := _newest(shown)).built == shown.built else shown


def _rival(new: InstanceView) -> str:
    """The instance that `new` is compared with by default.

    That is the one before its run, if the run changed its version's builders. Else it is the last instance
    of another version, else the one before its run, else the last of another run, else the oldest.
    """
    tv, ids = new.tv, new.tv.get_table_instances(new.table)
    if len(ids) < 2:
        raise NotFoundError(f'table "{new.table}" has just one instance, so there is nothing to compare yet.')
    own = tv.get_table_instances(new.table, new.version)
    before = [own[own.index(new.built) - 1]] if new.built in own[1:] else []
    if before and tv.get_builders(new.table, before[0]) != tv.get_builders(new.table, new.id):
        return before[0]
    others = [each for each in picker_choices(new) if each["id"] != new.built]
    versions = (each["id"] for each in others if each["version"] != new.version)
    return str([*versions, *before, *(each["id"] for each in others if not each["edited"]), ids[0]][0])


def highlighted(old: str, new: str) -> tuple[list[Piece], list[Piece]]:
    """Mark where two texts differ, unless they have little in common, as two labels have."""
    one, other = (re.findall(r"\w+|\s+|.", text) for text in (old, new))
    start = len(commonprefix([one, other]))  # noqa: RUF071 (these are not paths)
    end = len(commonprefix([one[start:][::-1], other[start:][::-1]]))  # noqa: RUF071
    left, right = one[start : len(one) - end], other[start : len(other) - end]
    middle = [("replace", 0, len(left), 0, len(right))]
    if max(len(left), len(right)) <= _MOST_WORDS:  # the search takes quadratic time
        middle = list(SequenceMatcher(None, left, right).get_opcodes())
    head, tail = "".join(one[:start]), "".join(one[len(one) - end :])
    inner = [(tag != "equal", "".join(left[a:b]), "".join(right[c:d])) for tag, a, b, c, d in middle]
    runs = [(False, head, head), *inner, (False, tail, tail)]
    if not any(text.strip() for differs, text, _ in runs if not differs):
        return [(False, old)], [(False, new)]
    return [(differs, text) for differs, text, _ in runs], [(differs, text) for differs, _, text in runs]
