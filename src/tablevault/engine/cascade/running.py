"""Choose a builder's calls round by round, and give the other rows their predictions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tablevault.builders.shape import Shape
from tablevault.engine.cascade.classifier import require_extra
from tablevault.engine.cascade.keeping import Keeper
from tablevault.engine.cascade.members import CascadeRows
from tablevault.engine.cascade.reporting import describe, report
from tablevault.engine.cascade.result import CascadeResult
from tablevault.engine.cascade.steps import Ask, advance, call_range, so_far
from tablevault.engine.cascade.table import Settings
from tablevault.engine.prepare import Step
from tablevault.engine.progress import Demand
from tablevault.engine.run import Run
from tablevault.engine.steps.ask import Asking
from tablevault.engine.steps.classify import Classified, SortedRows
from tablevault.provenance.verdicts import Verdicts
from tablevault.store.marks import Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.values.column import Rows
from tablevault.values.plain import Failure, UnstorableError
from tablevault.values.wording import counted

_LIKELY_SLIP = 0.5


class CascadeRun(Asking):
    def __init__(self, run: Run, step: Step, classified: Classified, verdicts: Verdicts) -> None:
        super().__init__(run, step, classified, verdicts)
        cascade, arguments, sorter, rows = (
            step.builder.cascade,
            classified.arguments,
            classified.sorter,
            classified.rows,
        )
        assert cascade is not None
        self._builder, self._choices = step.builder, cascade.choices
        self._sorter, self._sorted, options = sorter, rows, cascade.options
        self._settings = Settings(options.agreement, options.confidence, options.seed)
        self._rows = CascadeRows(run, step, cascade, arguments, rows, verdicts)
        sorter.note_uses(self._rows.features.uses)
        self._keeper = Keeper(run, step, sorter.pools, self._rows.question, self._settings)
        self._state = self._keeper.load(self._rows.table())
        self._outside = np.setdiff1d(rows.missing, self._rows.members)
        """The missing rows that only the model can answer."""
        self._slips = [
            f"the cascade's {name} is only {share:g}, which promises little. It is the share that must "
            "hold, such as 0.95"
            for name, share in zip(("agreement", "confidence"), self._settings.terms, strict=True)
            if share < _LIKELY_SLIP
        ]
        if not run.mode.is_execution:  # a plan, a preview or a score uses the predictions that stand
            self._take(so_far(self._state, self._rows.table(), self._settings))

    def rounds(self) -> Iterator[SortedRows]:
        return map(self._sorted.only, self._rounds()) if self.run.mode.is_execution else super().rounds()

    def _rounds(self) -> Iterator[Rows]:
        run, rows, features = self.run, self._rows, self._rows.features
        for text in self._slips:
            run.warn(Note(NoteKind.RUN, text, self._builder.name))
        if count := int((~features.is_usable[self._outside]).sum()):
            text = (
                f"the cascade's features are null, failed or missing in {counted(count, 'row')}, which the "
                "model must answer"
            )
            run.warn(Note(NoteKind.RUN, text, self._builder.name))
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
        self.facts["cascade"] = info = describe(run, self._keeper, rows, self._sorted, step, self._choices)
        report(run, self._builder.name, info, step.result, self._settings, self._choices)

    def _take(self, result: CascadeResult) -> None:
        shape, failed = Shape(self._builder.columns, self._builder.spec.dtypes), self._sorted.failed
        misfits = {}
        for label, choice in enumerate(self._choices):
            try:
                shape.split(choice)
            except UnstorableError as error:
                misfits[label] = Failure(str(error))
        for walk in result.walks:
            rows = self._rows.members[walk.rows]
            self._sorter.leave_out(self._sorted, rows)
            for row, label, confidence in zip(
                rows.tolist(), walk.labels.tolist(), walk.confidences.tolist(), strict=True
            ):
                if label in misfits:
                    failed[row] = misfits[label]
                else:
                    failed.pop(row, None)  # a preview or a score had left it out
                    self.values[row] = self._choices[label]
                    self.marks[row] = Mark.predicted(confidence, walk.id)

    def planned(self, demand: Demand) -> Demand:
        """`demand` counts a call for each row that has no answer or prediction, which is the most."""
        features, table = self._rows.features, self._rows.table()
        fewest, most = call_range(self._state, table, self._settings)
        if demand.waiting or features.is_pending[self._outside].any():
            fewest = 0  # the rows that are not known yet may make the others worth a classifier
        elif self._builder.cache == "shared":  # rows with one question share a call
            fewest = max(0, fewest - len(self._sorted.missing) + len(self._sorted.calls))
        fewest = min(demand.make, fewest + int((~features.is_pending[self._outside]).sum()))
        is_too_small = 0 < most == fewest == demand.make and not self._state.walks
        cautions = ["too few rows for the cascade to gain"] if is_too_small else []
        return replace(
            demand,
            fewest=fewest,
            predicted=len(self.values),
            cautions=(*demand.cautions, *cautions, *self._slips),
        )
