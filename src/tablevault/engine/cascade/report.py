"""Say what a finished cascade saved, what it guarantees, and what its audits found."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tablevault.engine.cascade.table import Table
from tablevault.engine.cascade.walk import Walk, complement, standing
from tablevault.errors import counted
from tablevault.store.records import CascadeInfo, LabelInfo
from tablevault.values.text import money, shorten

_RARE_LABELS_SHOWN, _WORST_LABELS_SHOWN = 5, 3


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
    counts = (np.bincount(labels[labels >= 0], minlength=len(choices)).tolist() for labels in groups)
    by_label = zip(choices, *counts, strict=True)
    return tuple(LabelInfo(*facts, rare=rows < allowed) for *facts, rows in by_label)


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
