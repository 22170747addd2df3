"""What a finished cascade leaves in its instance, and what it tells the user."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tablevault.engine.cascade.keeping import Keeper
from tablevault.engine.cascade.members import CascadeRows
from tablevault.engine.cascade.result import CascadeResult, WalkResult
from tablevault.engine.cascade.steps import Done
from tablevault.engine.cascade.table import Settings
from tablevault.engine.run import Run
from tablevault.engine.steps.classify import SortedRows
from tablevault.store.notes import Note, NoteKind
from tablevault.store.origins import cost_of, put_origins_file
from tablevault.store.records import CascadeInfo, LabelInfo, WalkInfo
from tablevault.values.text import money, shorten
from tablevault.values.wording import counted

_LABELS_SHOWN = 3
_SLIGHT = 0.005
"""A guarantee that has lost less agreement than this, as by a few edited rows, is stated with no warning."""


def describe(
    run: Run, keeper: Keeper, rows: CascadeRows, done: SortedRows, step: Done, choices: Sequence[Any]
) -> CascadeInfo:
    result, objects, origins = step.result, run.workspace.objects, done.origins

    def of_walk(walk: WalkResult) -> WalkInfo:
        earlier = keeper.earlier_walk(walk.id)
        if earlier and objects.adopt(earlier.training_calls):
            count, calls = earlier.trained_on, earlier.training_calls
        else:
            trained = rows.members[walk.trained_on]
            count, calls = (
                len(trained),
                put_origins_file(objects, origins.take(trained[origins.segment[trained] >= 0])),
            )
        facts = {
            name: getattr(walk, name)
            for name in ("id", "audits", "disagreements", "unanswered", "budget", "confidence")
        }
        return WalkInfo(predicted=len(walk.rows), trained_on=count, training_calls=calls, **facts)

    walks, predicted = tuple(map(of_walk, result.walks)), result.predicted
    asked = np.flatnonzero(origins.segment >= 0)
    answered = origins.take(np.setdiff1d(asked, list(done.failed)))
    calls = len(np.unique(np.stack([answered.segment, answered.number]), axis=1).T)
    cost = cost_of(answered, run.workspace.segment_path) if calls else None
    state = step.state
    has_lost_rows = bool((rows.table().find(state.named_rows) < 0).any())
    return CascadeInfo(
        rows=len(np.union1d(rows.members, asked)),
        asked=len(asked),
        predicted=predicted,
        saved=0.0 if not predicted else None if cost is None else cost / calls * predicted,
        agreement=result.guarantee.agreement,
        confidence=result.guarantee.confidence,
        walks=walks,
        labels=tuple(
            LabelInfo(choice, each.audits, each.disagreements, each.missed, label in result.rare_labels)
            for label, (choice, each) in enumerate(zip(choices, result.by_label, strict=True))
            if walks
        ),
        question=rows.question,
        state=keeper.put(state, [each.training_calls for each in walks]),
        has_lost_rows=has_lost_rows or any(each.has_lost_rows for each in keeper.earlier),
        has_untraced_rows=(has_lost_rows and keeper.found_open)
        or any(each.has_untraced_rows for each in keeper.earlier),
    )


def report(
    run: Run,
    builder: str,
    info: CascadeInfo,
    result: CascadeResult,
    settings: Settings,
    choices: Sequence[Any],
) -> None:
    """These notes stay with the cells, so a run that reuses them says the same."""

    def note(text: str) -> Note:
        return Note(NoteKind.CELLS, text, builder)

    asked = f"{info.asked:,} of {counted(info.rows, 'row')} asked"
    if not info.predicted:
        why = ": too few rows for a cascade to gain" if result.is_too_small else ", and none predicted"
        run.instance.note(note(asked + why))
        return
    saved = f"{counted(info.predicted, 'call')} of unknown cost" if info.saved is None else money(info.saved)
    promise = result.guarantee
    failed = f", counting {counted(promise.failed, 'failed row')} as disagreeing" if promise.failed else ""
    run.instance.note(note(f"{asked}; {saved} saved; the column {promise}{failed}; {_audits(info)}"))
    if (
        promise.confidence < settings.confidence
        or replace(promise, failed=0).agreement < settings.agreement - _SLIGHT
    ):
        text = (
            "its guarantee is weaker than was asked, as rows were added, edited or removed after its "
            "first audit. To restore it with one new audit, raise the cascade's agreement or "
            "confidence a little"
        )
        run.warn(note(text))
    if rare := result.rare_label_warning(choices):
        run.warn(note(rare))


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
