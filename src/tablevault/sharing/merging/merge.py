"""Give a version that both sides changed a new latest instance, which has the work of both."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from tablevault.engine.ingest.intake import reads_files
from tablevault.provenance.actor import Actor
from tablevault.sharing.merging.three_way import RowMerge, Sides
from tablevault.store.disputes import conflict_notes, conflicts_text
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.lookup import last_instance
from tablevault.store.names import CAPTURED_ENDING
from tablevault.store.notes import Note, NoteKind
from tablevault.store.records import InstanceInfo
from tablevault.store.shared import Contest
from tablevault.store.store import Store
from tablevault.writes.committing import committing
from tablevault.writes.corrections.editing import Edit, follow_corrections
from tablevault.writes.protocol import Operation, Overtaken, corrections_lock, operate


def settle_contest(actor: Actor, contest: Contest, borrow: Callable[[str], Instance | None]) -> list[str]:
    """Gives what the user should know. It can be repeated. `borrow` gives the source's instances."""

    def merged(operation: Operation, sides: Sides) -> Edit | None:
        base, ours, theirs = sides
        if ours.info.merged_with == theirs.info.id:
            return _corrected(operation, ours, [], False)
        has_own_rows = all(reads_files(builder) for each in (ours, theirs) for builder in each.info.builders)
        if not (has_own_rows and _both_made(*sides)):
            return _corrected(operation, *_choose(*sides))
        base = (borrow(base.info.id) or base) if base and base.archived else base
        return RowMerge(operation, (base, ours, theirs), {*contest.operations, ours.info.operation}).run()

    while sides := _sides(actor.store, contest):
        with suppress(Overtaken):
            return _commit(actor, sides, merged)
    return []


def _sides(store: Store, contest: Contest) -> Sides | None:
    """Ours is the version's latest, which a write since the pull may have changed. None if one is gone."""
    ids = (contest.base or "", contest.ours, contest.theirs)
    base, ours, theirs = (instance_by_id(store, each) for each in ids)
    if theirs is None or theirs.archived:
        return None
    latest = last_instance(store, theirs.table, contest.version)
    ours = ours if latest is None or latest.info.id == theirs.info.id else latest
    return None if ours is None or ours.archived else (base, ours, theirs)


def _made_in(instance: Instance) -> tuple[object, ...]:
    """The same for instances that differ only in their corrections."""
    info = instance.info
    return (info.unedited or info.origin if info.edited else info.id), info.by_hand


def _both_made(base: Instance | None, ours: Instance, theirs: Instance) -> bool:
    return len({_made_in(each) for each in (base, ours, theirs) if each}) == (3 if base else 2)


def _recipe(instance: Instance) -> object:
    """Without the endings that come from the table's id, which two vaults need not share."""
    texts = {name: CAPTURED_ENDING.sub("", text) for name, text in instance.builder_texts().items()}
    codes = filter(None, (each.code for each in instance.info.builders))
    captured = [code.fingerprint for code in codes if CAPTURED_ENDING.search(code.module)]
    return texts, captured, instance.info.primary_key


def _choose(base: Instance | None, ours: Instance, theirs: Instance) -> tuple[Instance, list[Note], bool]:
    """The instance to go on from, any conflict, and whether a refresh has still to join the other's calls."""
    if not _both_made(base, ours, theirs):
        return ours if base and _made_in(theirs) == _made_in(base) else theirs, [], False
    mine, other, was = _recipe(ours), _recipe(theirs), base and _recipe(base)
    if mine != other and was not in (mine, other):
        text = (
            f'both sides changed how version "{ours.info.version}" is made, and the first pushed, '
            f"{theirs.info.id}, holds. The other is {ours.info.id}"
        )
        return theirs, [Note(NoteKind.CONFLICT, text)], False
    cells = [[(each.name, each.digest) for each in side.info.schema] for side in (ours, theirs)]
    return ours if other == was != mine else theirs, [], cells[0] != cells[1]


def _corrected(operation: Operation, winner: Instance, notes: list[Note], is_unjoined: bool) -> Edit | None:
    """None if `winner` is the latest instance already, and lacks nothing."""
    operation.require_held(winner)
    follow_corrections(edit := Edit(operation, winner))
    latest = last_instance(operation.store, winner.table, winner.info.version)
    is_current = winner.info.corrections == winner.table.corrections and not edit.corrected
    if latest and latest.info.id == winner.info.id and is_current and not notes and not is_unjoined:
        return None
    is_unjoined = bool(winner.info.builders) and (is_unjoined or bool(winner.info.unjoined))
    kept = [each for each in winner.info.typed_notes if each.kind in (NoteKind.CONFLICT, NoteKind.LEFT_OUT)]
    edit.info = edit.info.with_notes([*kept, *notes])
    edit.update(description="merged", unjoined=is_unjoined or msgspec.UNSET)
    return edit


def _commit(actor: Actor, sides: Sides, make: Callable[[Operation, Sides], Edit | None]) -> list[str]:
    """Raises `Overtaken` if the table changed meanwhile."""
    _, ours, theirs = sides
    store, version = actor.store, ours.info.version
    before = (store.catalog.latest(ours.table.id, version), ours.table)
    with operate(actor, "merge", None, table=ours.table.name) as operation:
        operation.lock_table(ours.table.name, lambda table: [corrections_lock(table)])
        for each in (ours, theirs):
            operation.require_held(each)
        if staged := make(operation, sides):
            staged.update(former_keys=_former_keys(staged.info, ours.info, theirs.info) or msgspec.UNSET)
            staged.update(merged_with=theirs.info.id)
        with committing(operation, staged, version=version) if staged else operation.commit(version=version):
            if (store.catalog.latest(ours.table.id, version), store.catalog.table(ours.table.id)) != before:
                raise Overtaken
    merged = last_instance(store, ours.table, version)
    if staged is None or merged is None:
        return []
    new = [each.text for each in conflict_notes(merged.info) if each not in ours.info.typed_notes]
    said = [f'"{ours.table.name}": {each}' for each in (*new, *conflicts_text(merged))]
    if merged.info.unjoined:
        said.append(f'both sides executed "{ours.table.name}"; refresh joins their calls')
    return said


def _former_keys(merged: InstanceInfo, *sides: InstanceInfo) -> tuple[str, ...]:
    """The calls that a side made while the key had other types are still reused."""

    def types(info: InstanceInfo) -> list[str]:
        return [info.columns[name].type for name in info.primary_key]

    alike = (each for each in sides if each.builders and each.primary_key == merged.primary_key)
    retyped = (each.id for each in alike if types(each) != types(merged))
    return tuple(dict.fromkeys([*(name for each in sides for name in each.former_keys or ()), *retyped]))
