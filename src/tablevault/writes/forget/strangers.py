"""Two vaults may give one key to two people, and a tombstone knows only the key."""

from collections.abc import Container, Iterator, Sequence
from itertools import pairwise

from tablevault.errors import ArgumentError
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.store.tombstones import Tombstone, covered_tables, key_part, keys_at
from tablevault.values.text import shorten
from tablevault.writes.forget.identity import rows_named
from tablevault.writes.forget.losses import ForgetScope, Losses


def refuse_to_erase_strangers(store: Store, tombstones: Sequence[Tombstone], shared: Container[str]) -> None:
    """Raise if other vaults' tombstones cover a row that they never saw. `shared` has the items they did."""
    losses, tables = Losses(store, ForgetScope()), store.catalog.tables()
    for tombstone in tombstones:
        for table in covered_tables(tables, tombstone):
            for name, rows in _added(losses, table, tombstone, shared):
                raise ArgumentError(  # it is logged, so it has no key
                    f'{tombstone.author} has forgotten keys of "{table.name}" that this vault has given to '
                    f"rows of its own, so nothing was pulled. They are at {shorten(rows)} in {name}. If they "
                    "are other people's, append them under new keys. Then forget their present keys here."
                )


def _added(
    losses: Losses, table: TableInfo, tombstone: Tombstone, shared: Container[str]
) -> Iterator[tuple[str, list[int]]]:
    """Each unshared write that added covered keys to a shared table, with their positions."""
    infos = sorted((each for each in losses.infos if each.table_id in table.ids), key=lambda e: e.sequence)
    seen = {each.id for each in infos if f"instance/{each.id}" in shared}
    if len(seen) in (0, len(infos)):
        return
    places = {}
    for name, rows in rows_named(losses, losses.of_table(table.ids), tombstone.keys).items():
        keys = (tuple(map(key_part, key)) for key in keys_at(losses.live[name].stored_key(), rows))
        places[name] = dict(zip(keys, rows.tolist(), strict=False))  # empty if it has no primary key
    known = {key for name in seen & places.keys() for key in places[name]}
    for before, info in pairwise(each for each in infos if not each.is_rejected):
        is_like = (before.version, before.primary_key) == (info.version, info.primary_key)
        is_write = is_like and {before.id, info.id} <= places.keys() and not info.merged_with
        if is_write and info.external and (new := places[info.id].keys() - places[before.id].keys() - known):
            yield info.id, sorted(places[info.id][key] for key in new)
