"""`push`: send a remote what it lacks, after taking in what it has."""

import random
import time
from pathlib import Path
from typing import TypeVar

from tablevault.errors import ArgumentError, counted
from tablevault.provenance.actor import Actor
from tablevault.sharing.items import Change, SharedInstance, decode, encode, needed_objects
from tablevault.sharing.pull import Sync, address_of, is_other_vault, syncing, table_names
from tablevault.sharing.receiving.download import Wanted
from tablevault.sharing.remote.log import BehindError, LogPosition
from tablevault.sharing.remote.objects import MissingObjectsError, hash_of
from tablevault.sharing.sending.offer import News, Offer, choose_news, must_clean
from tablevault.sharing.sources import Address, Moved, RemoteSource, folded, listed, position_of
from tablevault.store import disk
from tablevault.store.names import Names
from tablevault.store.records import SegmentInfo
from tablevault.store.shared import Kind, RemoteState, Taken

R = TypeVar("R")
_WORDS = {"corrections": "correction", "tombstone": "forgetting"}


def push(actor: Actor, remote: Address | None, tables: Names, reclaim: bool, process_id: str | None) -> str:
    store, address, names = actor.store, address_of(actor, remote), table_names(tables)
    if is_other_vault(address):
        message = f"{address} is a vault. Push to a folder of its own, or pull from there in that vault"
        raise ArgumentError(message)
    with syncing(actor, "push", process_id, tables=names) as sync:
        source = RemoteSource(store.layout, address, sync.show, create=remote is not None)
        if Path(source.address).is_relative_to(store.layout.root):
            raise ArgumentError(f"{source.address} lies inside the vault; push to a folder outside it")
        pushed, summary, tries = Moved(), list[str](), 0
        while True:
            try:
                state = _push_once(sync, source, names, pushed)
                if reclaim or state.must_reclaim:
                    summary.append(_reclaim(sync, source, state))
                break
            except BehindError:  # another push was first
                time.sleep(random.uniform(0, min(0.02 * 2 ** (tries := tries + 1), 2)))
        size = f" ({source.remote.traffic.sent / 1e6:,.1f} MB)"
        modules = f", with the modules {listed(pushed.modules)}" if pushed.modules else ""
        news = f"pushed {pushed}{modules}{size} to" if pushed else "nothing new for"
        summary.insert(0, f"{news} {source.address}")
        summary += [f"first pulled {sync.pulled}"] if sync.pulled else []
        sync.finish(summary, source.address if names is None else None)
    return sync.operation.id


def _push_once(sync: Sync, source: RemoteSource, names: list[str] | None, pushed: Moved) -> RemoteState:
    store = sync.actor.store
    offer = Offer(store)
    needed = names and [offer.tables[each].name for each in offer.resting_on(names)]
    state = sync.pull(source, Wanted(needed, may_lack=names is not None))
    if not state.items:
        sync.notes.append("that remote is new: nothing was there before")
    if names and must_clean(Offer(store, state.items), state, offer.resting_on(names)):
        sync.notes.append("it pulled all tables, since any of them may hold the forgotten rows")
        state = sync.pull(source, Wanted())
    with store.commit_lock():
        offer = Offer(store, state.items)
        news = choose_news(offer, state, names and offer.resting_on(names), sync.operation.workspace)
        if not news.sent and not news.removed:
            return state
        objects = _held_objects(sync, offer, news)
    items = [e.item(state.seen.get(e.id, state.number) if e.kind == "segment" else 0) for e in news.sent]
    items += news.removed
    change = encode(Change(items=tuple(items), erases=news.erases))
    objects[checksum := hash_of(change)] = change
    state = sync.save(state.but(is_uploading=True))
    position = source.remote.commit(position_of(state), {"change": checksum}, objects, progress=sync.show)
    _count(pushed, offer, news, state)
    stamps = {each.key: each.stamp for each in news.sent}
    sent = {each.key: folded(state.items.get(each.key), each, position.number) for each in items}
    taken = {key: Taken(each.record, stamps.get(key)) for key, each in sent.items()}
    seen = {name: each for name, each in state.seen.items() if f"segment/{name}" not in sent}
    state = state.but(items=state.items | sent, taken=state.taken | taken, seen=seen, is_thorough=True)
    return _landed(sync, state.but(must_reclaim=state.must_reclaim or news.erases), position)


def _landed(sync: Sync, state: RemoteState, position: LogPosition) -> RemoteState:
    return sync.save(state.but(number=position.number, hash=position.hash, is_uploading=False))


def _held_objects(sync: Sync, offer: Offer, news: News) -> dict[str, Path | bytes]:
    """All that the news rely on, kept from any deletion here for as long as the push takes."""
    workspace, described = sync.operation.workspace, [each.record for each in news.sent]
    objects: dict[str, Path | bytes] = {hash_of(each.data): each.data for each in news.sent}
    instances = [each for each in described if isinstance(each, SharedInstance)]
    segments = [each for each in described if isinstance(each, SegmentInfo)]
    for each in segments:  # an erasure replaces the file
        disk.link(offer.find(each.checksum), path := workspace.scratch())
        offer.files[each.checksum] = path
    corrections = [each for each in news.sent if each.kind == "corrections"]
    for offered in corrections:
        (path := workspace.scratch()).write_bytes(offered.data)
        offer.files[offered.stamp] = path
    for shared in instances:
        workspace.objects.pin(shared.info.id)
    needed = needed_objects(instances, segments, [each.item() for each in corrections], offer.find)
    return objects | {checksum: offer.find(checksum) for checksum in needed - objects.keys()}


def _count(pushed: Moved, offer: Offer, news: News, state: RemoteState) -> None:
    for each in news.sent:
        is_new, record = each.key not in state.items, each.record
        if isinstance(record, SharedInstance):
            pushed.counts["deletion" if record.deleted else "instance"] += is_new != record.deleted
        elif isinstance(record, SegmentInfo):
            pushed.counts["call"] += record.calls if is_new and not record.index else 0
        elif is_new and each.kind in _WORDS:
            pushed.counts[_WORDS[each.kind]] += len(record.splitlines())
        pushed.modules |= {each.id} if each.kind == "module" else set()
        pushed.tables |= {offer.tables[each.table].name} if each.table in offer.tables else set()
    pushed.modules |= {each.id for each in news.removed if each.kind == "module"}


def _reclaim(sync: Sync, source: RemoteSource, state: RemoteState) -> str:
    """Remove from the remote all that its items no longer need."""
    (folder := sync.operation.workspace.scratch()).mkdir()
    offer, (_, start) = Offer(sync.actor.store), source.remote.start()
    payloads = (entry.payload for entry in source.remote.read(start) if entry.payload)
    changes = {each["change"] for each in payloads if "change" in each}
    described = {item.record: item.kind for item in state.items.values() if item.record}

    def find(checksum: str) -> Path:
        if (path := offer.look_for(checksum)) is None:
            source.fetch([checksum], folder)
        return path or folder / checksum

    def read(kind: Kind, record: type[R]) -> list[R]:
        source.fetch(named := [each for each in described if described[each] == kind], folder)
        return [decode(folder / each, record) for each in named]

    corrections = [each for each in state.items.values() if each.kind == "corrections"]
    try:
        source.fetch([each.record for each in corrections if each.record], folder)
        instances, segments = read("instance", SharedInstance), read("segment", SegmentInfo)
        needed = needed_objects(instances, segments, corrections, find)
    except MissingObjectsError:
        if source.remote.read(position_of(state)):
            raise BehindError("the remote has changed") from None
        raise
    swept = source.remote.reclaim(position_of(state), {*changes, *described, *needed}, progress=sync.show)
    _landed(sync, state.but(must_reclaim=False), source.remote.commit(swept.position, {"reclaimed": True}))
    return f"freed {counted(swept.freed_bytes, 'byte')} there"
