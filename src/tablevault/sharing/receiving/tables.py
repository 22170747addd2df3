"""Match a source's tables with this vault's, and decide what becomes of each."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from tablevault.errors import ArgumentError
from tablevault.sharing.items import refused
from tablevault.sharing.receiving.download import Parcel
from tablevault.store import names, tables
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.values.records import Mutable


class Matched(Mutable):
    before: TableInfo | None
    """None if this vault is to gain it."""
    after: TableInfo


class TableMatch:
    """Two tables are one if they share an id, or were made apart under one name."""

    def __init__(self, store: Store, parcel: Parcel, notes: list[str]) -> None:
        self._store, self._parcel, self._notes = store, parcel, notes
        self._local = {table.id: Matched(table, table) for table in store.catalog.tables(deleted_too=True)}
        self._by_their_id: dict[str, Matched] = {}
        used = {item.table for item in parcel.items}
        known = store.catalog.all_instance_ids()
        live = (each.info for each in parcel.instances.values() if not each.deleted)
        gaining = {info.table_id for info in live if info.id not in known}
        changed = {item.id for item in parcel.of_kind("table")}
        unmatched = []
        for name, theirs in parcel.tables.items():
            same = (each for each in self._local.values() if not set(each.after.ids).isdisjoint(theirs.ids))
            match = min(same, key=lambda each: each.after.deleted, default=None)
            was = self._was(name)
            returns = not theirs.deleted and bool(gaining.intersection(theirs.ids) or (was and was[2]))
            if match and not (match.after.deleted and returns):
                self._join(theirs, match)
                if name in changed and not match.after.deleted:
                    self._choose_current(theirs, match, was[1] if was else None)
                    _merge_checks(theirs, match, was[4] if was and len(was) > 4 else ())
                    if theirs.deleted:
                        self._delete(match)
            elif name in changed or not used.isdisjoint(theirs.ids):
                unmatched.append(theirs)
        self._rename_all(sorted(changed & parcel.tables.keys()))  # the deleted ones have given up their names
        for theirs in unmatched:
            if match := None if theirs.deleted else self._holder(theirs.name):
                self._choose_current(theirs, match, None)
                _merge_checks(theirs, match, ())
            self._join(theirs, match or self._new(theirs))

    def _was(self, name: str) -> list[Any] | None:
        """A table's stamp when it was last pushed or pulled: name, current version, deletion and more."""
        taken = self._parcel.state.taken.get(f"table/{name}")
        return msgspec.json.decode(taken.stamp, type=list) if taken and taken.stamp else None

    def _holder(self, name: str) -> Matched | None:
        live = (each for each in self._local.values() if not each.after.deleted)
        return next((each for each in live if names.normal(each.after.name) == names.normal(name)), None)

    def _new(self, theirs: TableInfo) -> Matched:
        """One that was deleted here comes back as a new table, and the deleted one stays in the archive."""
        table_id = names.new_table_id() if theirs.id in self._local else theirs.id
        aliases = tuple(each for each in theirs.aliases if not self._store.catalog.table_named(each))
        table = theirs.but(id=table_id, aliases=aliases, retired=0, corrections=0, corrections_checksum="")
        match = self._local[table_id] = Matched(None, table)
        return match

    def _join(self, theirs: TableInfo, match: Matched) -> None:
        ours = match.after
        others = tuple(each for each in dict.fromkeys([*ours.ids, *theirs.ids]) if each != ours.id)
        been = tuple(sorted({*(ours.been_current or ()), *(theirs.been_current or ())}))
        match.after = ours.but(other_ids=others or msgspec.UNSET, been_current=been or msgspec.UNSET)
        for each in theirs.ids:
            if each not in self._by_their_id or not match.after.deleted:
                self._by_their_id[each] = match

    def _choose_current(self, theirs: TableInfo, match: Matched, then: str | None) -> None:
        """`then` was the current version when the table was last pushed or pulled."""
        ours, mine, other = match.after, match.after.current or None, theirs.current or None
        if mine == then:
            match.after = ours.but(current=theirs.current or ours.current)
        elif other not in (then, mine, None):
            both = f'both sides chose the current version of "{ours.name}"'
            self._notes.append(f"{both}: it stays {mine} here, and was {other} there")

    def _delete(self, match: Matched) -> None:
        ours, stays = match.after, f'"{match.after.name}" was deleted there, and stays for its'
        own = (f"instance/{each}" for each in self._store.catalog.instance_ids(ours.id))
        if any(each not in self._parcel.state.items for each in own):
            self._notes.append(f"{stays} instances that are not pushed")
        elif tables.draft_versions(self._store.layout, ours):
            self._notes.append(f"{stays} draft")
        else:
            match.after = ours.but(deleted=True)

    def _rename_all(self, changed: list[str]) -> None:
        """Each once its new name is free. Left under the old one, its readers would read another table."""
        waiting = {name: new for name in changed if (new := self._new_name(name))}
        while waiting:
            for name, new in waiting.items():
                if self._holder(new) in (None, match := self._by_their_id[name]):
                    break
            else:
                raise ArgumentError(
                    f'"{match.after.name}" was renamed "{new}" there, and this vault has another table of '
                    "that name. Rename that one, and try again."
                )
            match.after = match.after.renamed(waiting.pop(name))
            self._local[match.after.id] = self._local.pop(match.after.id)  # they are moved in this order

    def _new_name(self, name: str) -> str | None:
        if (match := self._by_their_id.get(name)) is None:
            return None
        ours, theirs, was = match.after, self._parcel.tables[name], self._was(name)
        if ours.deleted or theirs.deleted or theirs.name in (ours.name, was and was[0]):
            return None
        if was and ours.name != was[0]:
            message = f'"{ours.name}" keeps its name here, though it was renamed "{theirs.name}" there'
            self._notes.append(message)
            return None
        return theirs.name if was or theirs.name not in ours.aliases else None

    def of(self, table_id: str) -> TableInfo:
        """What one of the source's tables is here, once the pull has committed."""
        if table_id not in self._by_their_id:
            raise refused(f"records of the table {table_id[:80]!r}, and not that table")
        return self._by_their_id[table_id].after

    def local_id(self, table_id: str | None) -> str | None:
        match = self._by_their_id.get(table_id or "")
        return match.after.id if match else table_id

    def __getitem__(self, local_id: str) -> Matched:
        return self._local[local_id]

    def __iter__(self) -> Iterator[Matched]:
        """Those that are deleted come first, and new ones last, so that each name is free in time."""
        return iter(sorted(self._local.values(), key=lambda e: (e.before is None, not e.after.deleted)))


def _merge_checks(theirs: TableInfo, match: Matched, had: Sequence[str]) -> None:
    """A check that either side added stays, and one that either removed goes."""
    here, there = match.after.checks or (), theirs.checks or ()
    kept = (each for each in (*here, *there) if each not in had or (each in here and each in there))
    match.after = match.after.but(checks=tuple(dict.fromkeys(kept)) or msgspec.UNSET)
