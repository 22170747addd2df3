"""What is worth saying about how an instance was made. Each entry of `_FINDERS` may add a badge."""

from collections.abc import Callable
from dataclasses import dataclass

from tablevault.vault import TableVault
from tablevault.web.instances import InstanceView


@dataclass(frozen=True)
class Trait:
    name: str
    words: str
    tone: str = ""
    code: str = ""


def _partial(tv: TableVault, shown: InstanceView) -> Trait | None:
    if shown.facts["status"] != "partial":
        return None
    return Trait(
        "partial", "Its run was stopped early, so the cells that it had not made count as failed.", "stale"
    )


def _query(tv: TableVault, shown: InstanceView) -> Trait | None:
    builder = next((each for each in shown.facts["builders"] if each.get("trace")), None)
    if builder is None:
        return None
    reason = builder["trace"].get("reason")
    traced = f"are traced only by column: {reason}" if reason else "are each traced to their source cells"
    notes = "".join(f" {note}." for note in tv.get_descriptions(shown.table, shown.built)["notes"])
    text = tv.get_builders(shown.table, shown.id)[builder["name"]]
    return Trait("query", f"Its rows come from a query, and its cells {traced}.{notes}", code=text)


def _cascade(tv: TableVault, shown: InstanceView) -> Trait | None:
    columns = [each["name"] for each in shown.facts["schema"] if each.get("predicted")]
    if not columns:
        return None
    notes = "".join(
        f" {note.rstrip('.')}." for note in tv.get_descriptions(shown.table, shown.built)["notes"]
    )
    return Trait(
        "cascade", f"A classifier predicted the cells of {', '.join(columns)} that are marked ≈.{notes}"
    )


_FINDERS: list[Callable[[TableVault, InstanceView], Trait | None]] = [_partial, _query, _cascade]


def traits_of(tv: TableVault, shown: InstanceView) -> list[Trait]:
    return [trait for find in _FINDERS if (trait := find(tv, shown))]
