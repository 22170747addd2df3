"""Run a cascade: choose its calls round by round, give the other rows their predictions, and report."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tablevault.builders.shape import Shape
from tablevault.engine.cascade.classifier import load_libraries
from tablevault.engine.cascade.keeping import Keeper
from tablevault.engine.cascade.members import CascadeRows
from tablevault.engine.cascade.steps import State, advance, call_range, up_to_date
from tablevault.engine.cascade.table import UNKNOWN, Table
from tablevault.engine.cascade.walk import Walk, complement, error_budget, standing
from tablevault.engine.run import BuilderRun, Demand
from tablevault.engine.steps.ask import Asking
from tablevault.engine.steps.classify import SortedRows
from tablevault.errors import counted
from tablevault.provenance.verdicts import Verdicts
from tablevault.store.calls import cost_of, put_origins_file
from tablevault.store.marks import Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.store.records import CascadeInfo, LabelInfo, WalkInfo
from tablevault.values.column import Rows
from tablevault.values.plain import Failure, UnstorableError
from tablevault.values.text import money, shorten

_RARE_LABELS_SHOWN, _WORST_LABELS_SHOWN = 5, 3
_LIKELY_SLIP = 0.5
_SLIP = "the cascade's {} is only {:g}, which promises little. It is the share that must hold, such as 0.95"


class CascadeRun(Asking):
    def __init__(self, run: BuilderRun, verdicts: Verdicts) -> None:
        super().__init__(run, verdicts)
        cascade = run.builder.cascade
        assert cascade is not None
        self._choices, self._options = cascade.choices, cascade.options
        self._covered = CascadeRows(run, cascade, self)
        self.sorter.uses |= dict.fromkeys(self._covered.features.uses)
        self._keeper = Keeper(run, self.sorter.keys.pools, self._covered.question, self._options)
        self._state = self._keeper.load()
        self._outside = np.setdiff1d(self.rows.missing, self._covered.members)
        """The missing rows that only the model can answer."""
        shares = self._options.model_dump(include={"agreement", "confidence"})
        self._slips = [_SLIP.format(name, share) for name, share in shares.items() if share < _LIKELY_SLIP]
        if not run.mode.is_execution:  # a plan, a preview or a score uses the predictions that stand
            table = self._covered.table()
            self._take(up_to_date(self._state, table, self._options), table)

    def rounds(self) -> Iterator[SortedRows]:
        return map(self.rows.only, self._rounds()) if self.run.mode.is_execution else super().rounds()

    def _rounds(self) -> Iterator[Rows]:
        run, rows, features = self.run, self._covered, self._covered.features
        for text in self._slips:
            run.warn(text)
        if count := int((~features.is_usable[self._outside]).sum()):
            text = f"the cascade's features are null, failed or missing in {counted(count, 'row')}"
            run.warn(f"{text}, which the model must answer")
        outside: list[Rows] = [self._outside]
        while True:
            state, asked = advance(self._state, rows.table(), self._options)
            if not len(asked):
                break
            if state.training.rounds:
                load_libraries()
                features.prepare()
            if state is not self._state:
                self._keeper.save(state)
            self._state = state
            # Together, since a provider's batch that is still out may hold rows of both kinds.
            yield np.concatenate([rows.members[asked], *outside])
            outside = []
        yield from outside
        self._finish(state, rows.table())

    def _finish(self, state: State, table: Table) -> None:
        """The notes stay with the cells, so a run that reuses them says the same."""
        self._take(state, table)
        self.facts["cascade"] = info = self._describe(state, table)
        too_few = table.present(np.setdiff1d(state.too_few, state.bought))
        text = summary(info, len(table.failed), is_too_small=not state.walks and len(too_few) > 0)
        self.run.instance.note(Note(NoteKind.CELLS, text, self.run.builder.name))
        if warning := rare_label_warning(info):
            self.run.warn(warning, NoteKind.CELLS)

    def _take(self, state: State, table: Table) -> None:
        """Give the rows the predictions that stand."""
        shape, failed = Shape(self.run.builder.columns, self.run.builder.spec.dtypes), self.rows.failed
        misfits = {}
        for label, choice in enumerate(self._choices):
            try:
                shape.split(choice)
            except UnstorableError as error:
                misfits[label] = Failure(str(error))
        for walk, places in standing(state.walks, table):
            rows = self._covered.members[table.find(walk.ids[places])]
            self.sorter.leave_out(self.rows, rows)
            labels, confidences = walk.predicted[places].tolist(), walk.confidences[places].tolist()
            for row, label, confidence in zip(rows.tolist(), labels, confidences, strict=True):
                if label in misfits:
                    failed[row] = misfits[label]
                else:
                    failed.pop(row, None)  # a preview or a score had left it out
                    self.values[row] = self._choices[label]
                    self.marks[row] = Mark.predicted(confidence, walk.id)

    def planned(self, demand: Demand) -> Demand:
        """`demand` counts a call for each row that has no answer or prediction, which is the most."""
        features, table = self._covered.features, self._covered.table()
        fewest, most = call_range(self._state, table, self._options)
        if demand.waiting or features.is_pending[self._outside].any():
            fewest = 0  # the rows that are not known yet may make the others worth a classifier
        elif self.run.builder.cache == "shared":  # rows with one question share a call
            fewest = max(0, fewest - len(self.rows.missing) + len(self.rows.calls))
        fewest = min(demand.make, fewest + int((~features.is_pending[self._outside]).sum()))
        is_too_small = 0 < most == fewest == demand.make and not self._state.walks
        cautions = ["too few rows for the cascade to gain"] if is_too_small else []
        cautions = [*demand.cautions, *cautions, *self._slips]
        return demand.but(fewest=fewest, predicted=len(self.values), cautions=tuple(cautions))

    def _describe(self, state: State, table: Table) -> CascadeInfo:
        """What the finished cascade leaves in its instance."""
        keeper, origins, options, size = self._keeper, self.rows.origins, self._options, len(table.ids)
        kept = standing(state.walks, table)
        walks = tuple(self._describe_walk(walk, len(places), table) for walk, places in kept)
        predicted, budget = sum(each.predicted for each in walks), error_budget(options.agreement, size)
        asked = np.flatnonzero(origins.segment >= 0)
        answered = origins.take(np.setdiff1d(asked, list(self.rows.failed)))
        calls = len(np.unique(np.stack([answered.segment, answered.number]), axis=1).T)
        cost = cost_of(answered, self.run.workspace.segment_path) if calls else None
        has_lost_rows = bool((table.find(state.named_rows) < 0).any())
        return CascadeInfo(
            rows=len(np.union1d(self._covered.members, asked)),
            asked=len(asked),
            predicted=predicted,
            saved=0.0 if not predicted else None if cost is None else cost / calls * predicted,
            agreement=(size - min(predicted, budget) - len(table.failed)) / size if size else 1.0,
            confidence=options.confidence if predicted > budget else 1.0,
            walks=walks,
            labels=describe_labels(state.walks, table, self._choices, options.agreement),
            question=self._covered.question,
            state=keeper.put(state, [each.training_calls for each in walks]),
            has_lost_rows=has_lost_rows or any(each.has_lost_rows for each in keeper.earlier),
            has_untraced_rows=(has_lost_rows and keeper.found_open)
            or any(each.has_untraced_rows for each in keeper.earlier),
        )

    def _describe_walk(self, walk: Walk, cells: int, table: Table) -> WalkInfo:
        objects, origins = self.run.workspace.objects, self.rows.origins
        earlier = next(filter(None, (each.walk(walk.id) for each in self._keeper.earlier)), None)
        if earlier and objects.adopt(earlier.training_calls):
            count, calls = earlier.trained_on, earlier.training_calls
        else:
            trained = self._covered.members[np.sort(table.present(walk.trained_on))]
            answered = origins.take(trained[origins.segment[trained] >= 0])
            count, calls = len(trained), put_origins_file(objects, answered)
        _, answers = walk.counted_audits()
        return WalkInfo(
            id=walk.id,
            predicted=cells,
            audits=len(answers),
            disagreements=walk.disagreements,
            unanswered=int((answers == UNKNOWN).sum()),
            budget=error_budget(self._options.agreement, len(table.ids)),
            confidence=self._options.confidence,
            trained_on=count,
            training_calls=calls,
        )


def describe_labels(
    walks: Sequence[Walk], table: Table, choices: Sequence[Any], agreement: float
) -> tuple[LabelInfo, ...]:
    """No label counts as rare if nothing is predicted."""
    if not walks:
        return ()
    predicted, answers = np.concatenate([walk.counted_audits() for walk in walks], axis=1)
    differs = predicted != answers
    cells = np.concatenate([walk.predicted[places] for walk, places in standing(walks, table)])
    allowed = complement(agreement) * len(table.ids) if len(cells) else 0
    groups = predicted, predicted[differs], answers[differs], np.append(table.labels, cells)
    *tallies, rows = (np.bincount(labels[labels >= 0], minlength=len(choices)).tolist() for labels in groups)
    return tuple(map(LabelInfo, choices, *tallies, [count < allowed for count in rows]))


def summary(info: CascadeInfo, failed_rows: int, *, is_too_small: bool) -> str:
    text = f"{info.asked:,} of {counted(info.rows, 'row')} asked"
    if not info.predicted:
        return text + (": too few rows for a cascade to gain" if is_too_small else ", and none predicted")
    saved = f"{counted(info.predicted, 'call')} of unknown cost" if info.saved is None else money(info.saved)
    promise = f"at least {_percent(info.agreement)} of rows, with {_percent(info.confidence)} confidence"
    text += f"; {saved} saved; the column agrees with the model on {promise}"
    if failed_rows:
        text += f", counting {counted(failed_rows, 'failed row')} as disagreeing"
    return f"{text}; {_audits(info)}"


def _percent(share: float) -> str:
    """Rounded down, so that it never claims too much."""
    return f"{math.floor((1 - complement(share)) * 10_000) / 100:g}%"


def _audits(info: CascadeInfo) -> str:
    audits, wrong, failed = (
        sum(getattr(each, name) for each in info.walks) for name in ("audits", "disagreements", "unanswered")
    )
    text = f"{wrong:,} of {counted(audits, 'audit')} disagreed"
    if failed:
        text += f", counting {failed:,} that failed"
    worst = sorted((each for each in info.labels if each.audits), key=lambda each: -each.disagreements)
    named = worst[:_WORST_LABELS_SHOWN]
    shown = [f"{shorten(each.label, 40)} {each.disagreements:,} of {each.audits:,}" for each in named]
    return f"{text} ({', '.join(shown)}{', ...' if len(worst) > len(shown) else ''})" if shown else text


def rare_label_warning(info: CascadeInfo) -> str | None:
    if not (rare := [f'"{each.label}"' for each in info.labels if each.rare]):
        return None
    names = ", ".join(rare[:_RARE_LABELS_SHOWN])
    if len(rare) > _RARE_LABELS_SHOWN:
        names += f" and {len(rare) - _RARE_LABELS_SHOWN:,} more"
    labels = f"{counted(len(rare), 'label')} rarer than the disagreement allowed"
    advice = "Raise agreement, or remove the cascade, if rare labels matter."
    return f"the cascade could miss most rows of {labels}: {names}. {advice}"
