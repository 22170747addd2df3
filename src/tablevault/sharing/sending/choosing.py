"""Decide what a push sends."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tablevault.sharing.items import SharedInstance
from tablevault.sharing.sending.offer import Offer, Offered
from tablevault.store import calls, tombstones
from tablevault.store.erase import blanked, calls_used, live_instances
from tablevault.store.journal import SCHEMA
from tablevault.store.records import SegmentInfo
from tablevault.store.shared import Item, RemoteState, Taken
from tablevault.store.store import Store
from tablevault.store.workspace import Workspace

FULLER = "fuller"
"""The stamp of a segment of which this vault has calls that the remote lacks and needs."""


@dataclass(frozen=True)
class News:
    sent: list[Offered]
    removed: list[Item]
    erases: bool


def choose_news(
    store: Store, offer: Offer, state: RemoteState, tables: Collection[str] | None, workspace: Workspace
) -> News:
    """`tables` are ids. Call it after a pull of them, while no commit can happen."""
    everything = list(offer.everything())
    due = _tombstones_for(offer, state, tables)
    chosen = everything if tables is None else list(_of_tables(everything, tables, due))
    forgets = must_clean(offer, state, tables)
    if forgets:  # whatever the remote holds may hold the rows
        keys = {each.key for each in chosen} | state.taken.keys()
        chosen = [
            each for each in everything if each.key in keys and (each.kind != "module" or each in chosen)
        ]
    erasing = {each.table for each in everything if _is_deleted(each)}
    has_forgotten = any(each.kind == "tombstone" for each in everything)

    def is_news(each: Offered) -> bool:
        taken, item = state.taken.get(each.key), state.items.get(each.key)
        if taken is None or item is None or item.record is None:
            return item is None or item.record is None
        if each.kind == "segment":  # what only gc took from this vault stays for the others
            may_differ = taken.stamp == FULLER or has_forgotten or each.table in erasing
            return may_differ and each.stamp != taken.stamp
        is_revised = each.kind != "instance" or not each.stamp.startswith("0 ")
        return each.stamp != taken.stamp or (forgets and is_revised and each.item().record != item.record)

    sent = list(filter(is_news, chosen))
    if tables is not None:
        sent += _borrowed_calls(store, offer, state, tables, workspace)
    removed = list(_removed(state, {each.key for each in everything}, offer, tables))
    replaces = any(each.key in state.items and each.kind in ("instance", "segment") for each in sent)
    return News(sent, removed, forgets or replaces or any(each.kind != "module" for each in removed))


def must_clean(offer: Offer, state: RemoteState, tables: Collection[str] | None) -> bool:
    """Whether the remote may hold rows that a tombstone covers."""
    return any(
        key not in state.items or not state.is_thorough for key in _tombstones_for(offer, state, tables)
    )


def _tombstones_for(offer: Offer, state: RemoteState, tables: Collection[str] | None) -> set[str]:
    """The keys of those that concern these tables, what the remote holds, or what either was made from."""
    found, catalog = tombstones.all_tombstones(offer.store.layout), offer.store.catalog
    if found and tables is not None:
        held = {item.table for item in state.items.values()}
        ids = {*tables, *(each.id for each in offer.tables.values() if not held.isdisjoint(each.ids))}
        ids, known = offer.sources_of(ids, copies_too=True), catalog.tables(deleted_too=True)
        found = [each for each in found if any(t.id in ids for t in tombstones.covered_tables(known, each))]
    return {f"tombstone/{each.id}" for each in found}


def _is_deleted(offered: Offered) -> bool:
    return isinstance(offered.record, SharedInstance) and offered.record.deleted


def _of_tables(everything: list[Offered], tables: Collection[str], due: Collection[str]) -> Iterator[Offered]:
    instances = (
        each.record for each in everything if each.table in tables and isinstance(each.record, SharedInstance)
    )
    files = {name for each in instances if not each.deleted for name in each.info.checksums}
    for each in everything:
        if (
            each.table in tables
            or each.key in due
            or (each.kind == "module" and f"code/{each.id}.py" in files)
        ):
            yield each


def _removed(
    state: RemoteState, present: Collection[str], offer: Offer, tables: Collection[str] | None
) -> Iterator[Item]:
    """Deleted modules, and the corrections of deleted tables."""
    for key, item in state.items.items():
        is_gone = (
            item.record
            and key not in present
            and state.taken.get(key, Taken(None, None)).record == item.record
        )
        if is_gone and item.kind in ("module", "corrections") and tables is None:
            yield item.but(record=None)


def _borrowed_calls(
    store: Store, offer: Offer, state: RemoteState, tables: Collection[str], workspace: Workspace
) -> Iterator[Offered]:
    """Through a shared cache, a table can use another's calls. Only those go, as calls of its own."""
    instances = [each for each in live_instances(store) if each.table.id in tables]
    for name, mask in calls_used(store, instances).items():
        info, taken = store.catalog.segment(name), state.taken.get(f"segment/{name}")
        if info is None or info.table_id in tables or (taken and taken.stamp != FULLER):
            continue
        user, builder = next((i, b) for i in instances for b in i.info.builders if name in i.segments(b))
        info = info.but(table_id=user.table.id, builder=builder.name, columns=builder.columns, errors=0)
        others = [each for each in SCHEMA.names if each not in ("key", "time", "duration")]
        only_used = blanked(store.layout.segment(name), dict.fromkeys(others, ~mask))
        written: SegmentInfo = calls.write_segment(path := workspace.scratch(), info, only_used) or info
        offer.add_file(written.checksum, path)
        offered = Offered("segment", name, user.table.id, FULLER, written)
        if taken is None or taken.record != offered.item().record:
            yield offered
