"""What an instance's description says of a builder's cascade. Fields may be added, but none changed."""

from typing import Any

import msgspec


class WalkInfo(msgspec.Struct, frozen=True, kw_only=True):
    """Some rows that one classifier labelled, and their audit."""

    id: str
    predicted: int
    audits: int
    disagreements: int
    unanswered: int
    """Audits whose call failed. They are among the disagreements."""
    budget: int
    """With `confidence`, no more of its predictions than this differ from the model's answers."""
    confidence: float
    trained_on: int
    """How many answers and corrections trained the classifier."""
    training_calls: str
    """The checksum of the file that names the calls among those."""


class LabelInfo(msgspec.Struct, frozen=True):
    label: Any
    audits: int
    """Of rows that were predicted to have it."""
    disagreements: int
    missed: int
    """Audits in which the model gave it and the classifier another."""
    rare: bool
    """It is on fewer rows than may disagree."""


class CascadeInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a builder's cascade did, as of its execution."""

    rows: int
    asked: int
    """The rows that went to the model, in this run or an earlier one."""
    predicted: int
    saved: float | None
    """USD that the predicted rows would have cost, at the mean cost of the others. None if unknown."""
    agreement: float
    """The least share of the rows that agrees with the model, with `confidence`."""
    confidence: float
    walks: tuple[WalkInfo, ...]
    labels: tuple[LabelInfo, ...]
    question: str
    """A hash of the text that all rows' prompts share, and of the kind of features."""
    state: str
    """The checksum of the list of its files."""
    has_lost_rows: bool
    """It has learnt from rows that have since been edited or removed."""
    has_untraced_rows: bool
    """Some of those may have been in no instance, since the run that had them did not finish."""

    def shown(self) -> dict[str, Any]:
        facts = {
            name: value
            for name, value in msgspec.json.decode(msgspec.json.encode(self)).items()
            if name not in ("question", "state", "has_lost_rows", "has_untraced_rows")
        }
        for walk in facts["walks"]:
            del walk["training_calls"]
        return facts

    def walk(self, walk_id: str) -> WalkInfo | None:
        return next((each for each in self.walks if each.id == walk_id), None)
