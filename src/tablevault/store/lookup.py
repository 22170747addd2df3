"""Find tables and instances by the names that users give, now or as of a past moment."""

from collections.abc import Callable
from functools import partial

import msgspec

from tablevault.errors import ArgumentError, NotFoundError, suggest
from tablevault.store import names, tables
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.store.tables import current_version
from tablevault.values.records import Record


class Snapshot(Record, frozen=True):
    """The catalog at one moment. Instances never change, so the last sequence is enough to fix them."""

    sequence: int
    tables: tuple[TableInfo, ...]


def take_snapshot(store: Store) -> Snapshot:
    with store.catalog.atomic(write=False):
        return Snapshot(store.catalog.last_sequence(), tuple(store.catalog.tables()))


def find_table(store: Store, name: object, snapshot: Snapshot | None = None) -> TableInfo:
    """The table with this name or alias. With a snapshot, its active instances are those of then."""
    if not isinstance(name, str):
        raise ArgumentError(f"a table's name is text, not {name!r}")
    if snapshot is None:
        table = store.catalog.table_named(name) if name.isascii() else None
    else:
        table, then = None, next((each for each in snapshot.tables if each.is_named(name)), None)
        if then and (now := store.catalog.table(then.id)) and not now.deleted:
            table = now.but(retired=then.retired, current=then.current, been_current=then.been_current)
    if table is None:
        known = [each.name for each in (snapshot.tables if snapshot else store.catalog.tables())]
        raise NotFoundError(f'there is no table "{name}".{suggest(name, known)}')
    return table


def version_read(store: Store, table: TableInfo, has: Callable[[str], object] | None = None) -> str | None:
    """The version that a read which names none means, or None for whichever was committed last.

    For a table's own sources that is its own version, where the source `has` one that was never current.
    """
    own, been = store.reader, table.been_current
    is_trial = own and own != names.BASE and been is not msgspec.UNSET and own not in been
    if own and is_trial and (has(own) if has else store.catalog.latest(table.id, own)):
        return own
    return table.current or None


def version_meant(store: Store, name: object, version: str | None) -> str:
    """The version that a write or a trial means: the one named, else the table's current one."""
    if version is not None:
        return names.check_version(version)
    table = store.catalog.table_named(name) if isinstance(name, str) and name.isascii() else None
    return (table and current_version(store.catalog, table)) or names.BASE


def current_instance(store: Store, table: TableInfo, version: str | None = None) -> Instance | None:
    """The instance that such a read means, active or not."""
    return last_instance(store, table, version or version_read(store, table))


def find_instance(
    store: Store,
    table: TableInfo,
    instance_id: str | None = None,
    version: str | None = None,
    *,
    archived_too: bool = False,
    snapshot: Snapshot | None = None,
) -> Instance:
    """The instance with that id, else the latest of that version, else the one that readers get."""
    if instance_id is None:
        latest = partial(store.catalog.latest, table.id, after=table.retired)
        latest = partial(latest, until=snapshot.sequence) if snapshot else latest
        version = version_read(store, table, latest) if version is None else names.check_version(version)
        if info := latest(version):
            return Instance(store.layout, table, info)
        raise _why_none(store, table, version)
    instance_id = str(instance_id).encode(errors="replace").decode()
    found = instance_by_id(store, instance_id)
    if not found or found.table.id != table.id or (snapshot and found.info.sequence > snapshot.sequence):
        hint = suggest(instance_id, store.catalog.instance_ids(table.id)[::-1])
        raise NotFoundError(f'table "{table.name}" has no instance "{instance_id}".{hint}')
    if found.archived and not archived_too:
        way_out = f'To build it again, use create_instance("{table.name}", origin_id="{instance_id}").'
        error = NotFoundError(f'instance {instance_id} of "{table.name}" was deleted. {way_out}')
        raise error.advising("origin_id", create_instance=table.name)
    if version is not None and found.info.version != version:
        raise NotFoundError(f'instance {instance_id} has the version "{found.info.version}", not "{version}"')
    return found.but(table=table)


def find_kept(store: Store, table_name: str, instance_id: str) -> Instance:
    """An instance by its id, even if it, or the table of that name, was deleted."""
    if isinstance(instance_id, str) and instance_id.isascii():
        found = instance_by_id(store, instance_id)
        if found and found.table.deleted and found.table.is_named(str(table_name)):
            return found
    return find_instance(store, find_table(store, table_name), instance_id, archived_too=True)


def find_selected(
    store: Store, table: TableInfo, selector: str | None, snapshot: Snapshot | None = None
) -> Instance:
    """The instance that a reference's `(id)` or `(version)` means."""
    if selector is not None and not names.is_id(selector):
        try:
            return find_instance(store, table, version=selector, snapshot=snapshot)
        except ArgumentError:
            raise NotFoundError(f'table "{table.name}" has no instance or version "{selector}"') from None
    instance = find_instance(store, table, selector, snapshot=snapshot)
    if instance.info.sequence <= table.retired:
        raise NotFoundError(f'instance {selector} of "{table.name}" is no longer active: only its newest is')
    return instance


def last_instance(store: Store, table: TableInfo, version: str | None = None) -> Instance | None:
    """The instance committed last, active or not."""
    info = store.catalog.latest(table.id, version)
    return Instance(store.layout, table, info) if info else None


def previous_instance(store: Store, table: TableInfo, version: str) -> Instance | None:
    """What a new instance of a version follows on from: that version's last, else the current one."""
    return last_instance(store, table, version) or current_instance(store, table)


def _why_none(store: Store, table: TableInfo, version: str | None) -> NotFoundError:
    which = f' of version "{version}"' if version else ""
    if store.catalog.latest(table.id, version, until=table.retired):
        way_out = "read an earlier one by its id, or execute it again"
        return NotFoundError(f'table "{table.name}" has no active instance{which}; {way_out}')
    has_none = f'table "{table.name}" has no instance{which}'
    if version and (others := [each for each in store.catalog.versions(table.id) if each != version]):
        hint = " It is the current one; promote another." if version == table.current else ""
        return NotFoundError(f"{has_none}.{hint}{suggest(version, others)}")
    for each in store.catalog.unfinished():
        if each.table_id == table.id and each.status == "paused" and version in (None, each.version):
            message = f'{has_none} yet, as its execution is paused; resume_process("{each.id}") continues it'
            return NotFoundError(message).advising(resume_process=each.id)
    way_out = (
        "execute or write its draft" if tables.draft_versions(store.layout, table) else "make or pull one"
    )
    return NotFoundError(f"{has_none} yet; {way_out} first")


def all_instances(store: Store) -> list[Instance]:
    """Oldest first, the deleted ones too."""
    with store.catalog.atomic(write=False):
        known = {table.id: table for table in store.catalog.tables(deleted_too=True)}
        stored = [(info, gone) for gone in (False, True) for info in store.catalog.instances(archived=gone)]
    found = (Instance(store.layout, known[info.table_id], info, archived) for info, archived in stored)
    return sorted(found, key=lambda instance: instance.info.sequence)


def last_rejected(store: Store, table: TableInfo) -> Instance | None:
    """The instance that one of a table's checks keeps from readers, unless a later write has passed."""
    if not table.checks:
        return None
    current = current_instance(store, table)
    version = current_version(store.catalog, table)
    rejected = last_instance(store, table, names.rejected_version(version or names.BASE))
    if rejected is None or set(table.checks).isdisjoint(rejected.info.failed_checks or ()):
        return None
    written = current and (instance_by_id(store, current.info.unedited or "") or current)
    return None if written and written.info.sequence > rejected.info.sequence else rejected
