"""Choose a builder's calls round by round, and give the other rows their predictions."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tablevault.builders.cascading import Cascade
from tablevault.engine.cascade.classifier import require_extra
from tablevault.engine.cascade.keeping import Keeper
from tablevault.engine.cascade.reporting import describe, report
from tablevault.engine.cascade.result import CascadeResult
from tablevault.engine.cascade.rows import CascadeRows
from tablevault.engine.cascade.steps import Ask, advance, call_range, so_far
from tablevault.engine.cascade.table import Settings
from tablevault.engine.corrections import AppliedCorrections
from tablevault.engine.prepare import Step
from tablevault.engine.progress import Demand
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments
from tablevault.engine.steps.cautions import note_and_warn
from tablevault.engine.steps.shape import Shape
from tablevault.engine.steps.sorting import RowSorter, SortedRows
from tablevault.store.cascades import CascadeInfo
from tablevault.store.marks import Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.values.column import Rows
from tablevault.values.failure import Failure
from tablevault.values.plain import UnstorableError
from tablevault.values.wording import counted

_LIKELY_SLIP = 0.5


@dataclass
class Predicted:
    """Cells by row."""

    values: dict[int, Any] = field(default_factory=dict)
    marks: dict[int, Mark] = field(default_factory=dict)


class CascadeRun:
    def __init__(
        self,
        run: Run,
        step: Step,
        cascade: Cascade,
        arguments: Arguments,
        sorter: RowSorter,
        rows: SortedRows,
        applied: AppliedCorrections,
    ) -> None:
        self._run, self._builder, self._choices = run, step.builder, cascade.choices
        self._sorter, self._sorted, options = sorter, rows, cascade.options
        self._settings = Settings(options.agreement, options.confidence, options.seed)
        self._rows = CascadeRows(run, step, cascade, arguments, rows, applied)
        sorter.note_uses(self._rows.features.uses)
        self._keeper = Keeper(run, step, sorter.pools, self._rows.question, self._settings)
        self._state = self._keeper.load(self._rows.table())
        self._outside = np.setdiff1d(rows.missing, self._rows.members)
        """The missing rows that only the model can answer."""
        self.predicted = Predicted()
        self.info: CascadeInfo | None = None
        self._slips = [
            f"the cascade's {name} is only {share:g}, which promises little. It is the share that must "
            "hold, such as 0.95"
            for name, share in zip(("agreement", "confidence"), self._settings.terms, strict=True)
            if share < _LIKELY_SLIP
        ]

    def rounds(self) -> Iterator[Rows]:
        """The rows to ask, at least once. Their answers must be among the sorted rows before it goes on."""
        run, rows, features = self._run, self._rows, self._rows.features
        for text in self._slips:
            note_and_warn(run, Note(NoteKind.RUN, text, self._builder.name))
        if count := int((~features.is_usable[self._outside]).sum()):
            text = (
                f"the cascade's features are null, failed or missing in {counted(count, 'row')}, which the "
                "model must answer"
            )
            note_and_warn(run, Note(NoteKind.RUN, text, self._builder.name))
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
        self.info = describe(run, self._keeper, rows, self._sorted, step, self._choices)
        report(run, self._builder.name, self.info, step.result, self._settings, self._choices)

    def take_standing(self) -> None:
        """For a plan, a preview or a score, which use the predictions that stand and make none."""
        self._take(so_far(self._state, self._rows.table(), self._settings))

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
                    self.predicted.values[row] = self._choices[label]
                    self.predicted.marks[row] = Mark.predicted(confidence, walk.id)

    def with_range(self, demand: Demand) -> Demand:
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
            predicted=len(self.predicted.values),
            cautions=(*demand.cautions, *cautions, *self._slips),
        )
