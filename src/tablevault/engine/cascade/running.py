"""Run a cascade: choose its calls round by round, give the other rows their predictions, and report."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tablevault.builders.shape import Shape
from tablevault.engine.cascade.classifier import require_extra
from tablevault.engine.cascade.keeping import Keeper
from tablevault.engine.cascade.members import CascadeRows
from tablevault.engine.cascade.result import CascadeResult, WalkResult
from tablevault.engine.cascade.steps import Ask, State, advance, call_range, so_far
from tablevault.engine.cascade.table import Settings
from tablevault.engine.run import BuilderRun, Demand
from tablevault.engine.steps.ask import Asking
from tablevault.engine.steps.classify import Classified, SortedRows
from tablevault.store.marks import Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.store.origins import cost_of, put_origins_file
from tablevault.store.records import CascadeInfo, LabelInfo, WalkInfo
from tablevault.values.column import Rows
from tablevault.values.plain import Failure, UnstorableError
from tablevault.values.text import money, shorten
from tablevault.values.wording import counted

_LIKELY_SLIP = 0.5
_LABELS_SHOWN = 3
_SLIGHT = 0.005
"""A guarantee that has lost less agreement than this, as by a few edited rows, is stated with no warning."""


class CascadeRun(Asking):
    def __init__(self, run: BuilderRun, classified: Classified) -> None:
        super().__init__(run, classified)
        cascade = run.builder.cascade
        assert cascade is not None
        self._choices, options = cascade.choices, cascade.options
        self._settings = Settings(options.agreement, options.confidence, options.seed)
        self._covered = CascadeRows(run, cascade, classified)
        self.sorter.uses |= dict.fromkeys(self._covered.features.uses)
        self._keeper = Keeper(run, self.sorter.keys.pools, self._covered.question, self._settings)
        self._state = self._keeper.load(self._covered.table())
        self._outside = np.setdiff1d(self.rows.missing, self._covered.members)
        """The missing rows that only the model can answer."""
        self._slips = [
            f"the cascade's {name} is only {share:g}, which promises little. It is the share that must "
            "hold, such as 0.95"
            for name, share in zip(("agreement", "confidence"), self._settings.terms, strict=True)
            if share < _LIKELY_SLIP
        ]
        if not run.mode.is_execution:  # a plan, a preview or a score uses the predictions that stand
            self._take(so_far(self._state, self._covered.table(), self._settings))

    def rounds(self) -> Iterator[SortedRows]:
        return map(self.rows.only, self._rounds()) if self.run.mode.is_execution else super().rounds()

    def _rounds(self) -> Iterator[Rows]:
        run, rows, features = self.run, self._covered, self._covered.features
        for text in self._slips:
            run.warn(text)
        if count := int((~features.is_usable[self._outside]).sum()):
            run.warn(
                f"the cascade's features are null, failed or missing in {counted(count, 'row')}, which the "
                "model must answer"
            )
        outside: list[Rows] = [self._outside]
        while isinstance(step := advance(self._state, rows.table(), self._settings), Ask):
            if step.purpose == "training":
                require_extra()
                features.prepare()
            if step.state is not self._state:
                self._keeper.save(step.state)
            self._state = step.state
            # Together, since a provider's batch that is still out may hold rows of both kinds.
            yield np.concatenate([rows.members[step.rows], *outside])
            outside = []
        yield from outside
        self._take(step.result)
        self.facts["cascade"] = info = self._describe(step.state, step.result)
        self._report(info, step.result)

    def _take(self, result: CascadeResult) -> None:
        shape, failed = Shape(self.run.builder.columns, self.run.builder.spec.dtypes), self.rows.failed
        misfits = {}
        for label, choice in enumerate(self._choices):
            try:
                shape.split(choice)
            except UnstorableError as error:
                misfits[label] = Failure(str(error))
        for walk in result.walks:
            rows = self._covered.members[walk.rows]
            self.sorter.leave_out(self.rows, rows)
            predictions = zip(rows.tolist(), walk.labels.tolist(), walk.confidences.tolist(), strict=True)
            for row, label, confidence in predictions:
                if label in misfits:
                    failed[row] = misfits[label]
                else:
                    failed.pop(row, None)  # a preview or a score had left it out
                    self.values[row] = self._choices[label]
                    self.marks[row] = Mark.predicted(confidence, walk.id)

    def planned(self, demand: Demand) -> Demand:
        """`demand` counts a call for each row that has no answer or prediction, which is the most."""
        features, table = self._covered.features, self._covered.table()
        fewest, most = call_range(self._state, table, self._settings)
        if demand.waiting or features.is_pending[self._outside].any():
            fewest = 0  # the rows that are not known yet may make the others worth a classifier
        elif self.run.builder.cache == "shared":  # rows with one question share a call
            fewest = max(0, fewest - len(self.rows.missing) + len(self.rows.calls))
        fewest = min(demand.make, fewest + int((~features.is_pending[self._outside]).sum()))
        is_too_small = 0 < most == fewest == demand.make and not self._state.walks
        cautions = ["too few rows for the cascade to gain"] if is_too_small else []
        cautions = [*demand.cautions, *cautions, *self._slips]
        return replace(demand, fewest=fewest, predicted=len(self.values), cautions=tuple(cautions))

    def _describe(self, state: State, result: CascadeResult) -> CascadeInfo:
        """What the finished cascade leaves in its instance."""
        keeper, origins, predicted = self._keeper, self.rows.origins, result.predicted
        walks = tuple(map(self._describe_walk, result.walks))
        asked = np.flatnonzero(origins.segment >= 0)
        answered = origins.take(np.setdiff1d(asked, list(self.rows.failed)))
        calls = len(np.unique(np.stack([answered.segment, answered.number]), axis=1).T)
        cost = cost_of(answered, self.run.workspace.segment_path) if calls else None
        has_lost_rows = bool((self._covered.table().find(state.named_rows) < 0).any())
        labels = tuple(
            LabelInfo(choice, each.audits, each.disagreements, each.missed, label in result.rare_labels)
            for label, (choice, each) in enumerate(zip(self._choices, result.by_label, strict=True))
        )
        return CascadeInfo(
            rows=len(np.union1d(self._covered.members, asked)),
            asked=len(asked),
            predicted=predicted,
            saved=0.0 if not predicted else None if cost is None else cost / calls * predicted,
            agreement=result.guarantee.agreement,
            confidence=result.guarantee.confidence,
            walks=walks,
            labels=labels if walks else (),
            question=self._covered.question,
            state=keeper.put(state, [each.training_calls for each in walks]),
            has_lost_rows=has_lost_rows or any(each.has_lost_rows for each in keeper.earlier),
            has_untraced_rows=(has_lost_rows and keeper.found_open)
            or any(each.has_untraced_rows for each in keeper.earlier),
        )

    def _describe_walk(self, walk: WalkResult) -> WalkInfo:
        objects, origins = self.run.workspace.objects, self.rows.origins
        earlier = next(filter(None, (each.walk(walk.id) for each in self._keeper.earlier)), None)
        if earlier and objects.adopt(earlier.training_calls):
            count, calls = earlier.trained_on, earlier.training_calls
        else:
            trained = self._covered.members[walk.trained_on]
            answered = origins.take(trained[origins.segment[trained] >= 0])
            count, calls = len(trained), put_origins_file(objects, answered)
        names = ("id", "audits", "disagreements", "unanswered", "budget", "confidence")
        facts = {name: getattr(walk, name) for name in names}
        return WalkInfo(predicted=len(walk.rows), trained_on=count, training_calls=calls, **facts)

    def _report(self, info: CascadeInfo, result: CascadeResult) -> None:
        """These notes stay with the cells, so a run that reuses them says the same."""
        run, settings, promise = self.run, self._settings, result.guarantee
        text = f"{info.asked:,} of {counted(info.rows, 'row')} asked"
        if not info.predicted:
            text += ": too few rows for a cascade to gain" if result.is_too_small else ", and none predicted"
            run.instance.note(Note(NoteKind.CELLS, text, run.builder.name))
            return
        saved = (
            f"{counted(info.predicted, 'call')} of unknown cost" if info.saved is None else money(info.saved)
        )
        failed = (
            f", counting {counted(promise.failed, 'failed row')} as disagreeing" if promise.failed else ""
        )
        text += f"; {saved} saved; the column {promise}{failed}; {_audits(info)}"
        run.instance.note(Note(NoteKind.CELLS, text, run.builder.name))
        agreement = replace(promise, failed=0).agreement
        if promise.confidence < settings.confidence or agreement < settings.agreement - _SLIGHT:
            text = (
                "its guarantee is weaker than was asked, as rows were added, edited or removed after its "
                "first audit. To restore it with one new audit, raise the cascade's agreement or "
                "confidence a little"
            )
            run.warn(text, NoteKind.CELLS)
        if rare := result.rare_label_warning(self._choices):
            run.warn(rare, NoteKind.CELLS)


def _audits(info: CascadeInfo) -> str:
    audits, wrong, failed = (
        sum(getattr(each, name) for each in info.walks) for name in ("audits", "disagreements", "unanswered")
    )
    text = f"{wrong:,} of {counted(audits, 'audit')} disagreed"
    if failed:
        text += f", counting {failed:,} that failed"
    worst = sorted((each for each in info.labels if each.audits), key=lambda each: -each.disagreements)
    shown = [
        f"{shorten(each.label, 40)} {each.disagreements:,} of {each.audits:,}"
        for each in worst[:_LABELS_SHOWN]
    ]
    return f"{text} ({', '.join(shown)}{', ...' if len(worst) > len(shown) else ''})" if shown else text
