"""`pull`: take in what a remote, or another vault, has that this vault lacks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tablevault.errors import ArgumentError
from tablevault.provenance.actor import Actor
from tablevault.sharing.items import encode
from tablevault.sharing.merging.merge import settle_contest
from tablevault.sharing.receiving.download import Download, Parcel, Wanted
from tablevault.sharing.receiving.receiving import receive
from tablevault.sharing.remote.objects import MissingObjectsError
from tablevault.sharing.remote.remote import Remote
from tablevault.sharing.sources import Moved, PullSource, RemoteSource, Transfer, VaultSource, listed
from tablevault.store import disk, shared, tombstones
from tablevault.store.layout import is_vault
from tablevault.store.names import as_names, url_scheme
from tablevault.store.records import Lock
from tablevault.store.shared import RemoteState
from tablevault.values.text import shorten
from tablevault.values.wording import counted
from tablevault.writes.forget.forget import apply_tombstone
from tablevault.writes.protocol import Operation, operate

Address = str | os.PathLike[str]
_ALONE = Lock("vault's", "push and pull")


@dataclass(frozen=True)
class Sync:
    """One push or pull."""

    actor: Actor
    operation: Operation
    transfer: Transfer
    pulled: Moved

    def save(self, state: RemoteState) -> RemoteState:
        disk.write(shared.state_file(self.actor.store.layout, state.address), encode(state))
        return state

    def pull(self, source: PullSource, wanted: Wanted) -> RemoteState:
        """Bring the vault up to date with `source`, and merge. Gives what is then known of it."""
        store = self.actor.store
        self.operation.workspace.objects.unpin()  # of a push that was behind
        known = shared.remote_state(store.layout, source.address)
        parcel = self._download(source, known, wanted)
        state = parcel.state
        if state.number != known.number or not source.has_order:
            unpushed = (
                each.id for each in store.catalog.segments() if f"segment/{each.id}" not in state.items
            )
            parcel.state = state = state.but(
                seen={each: known.seen.get(each, known.number) for each in unpushed}
            )
        if not parcel.items:
            return state if state == known else self.save(state)
        self._forget_first(parcel, wanted)
        state = receive(self.operation, parcel, self.pulled, self.transfer.notes, has_order=source.has_order)
        self.settle()
        return state

    def _download(self, source: PullSource, known: RemoteState, wanted: Wanted) -> Parcel:
        """Again, if someone removed objects from the remote meanwhile."""
        workspace = self.operation.workspace
        (folder := workspace.scratch()).mkdir()
        state = source.catch_up(known, folder)
        while True:
            download = Download(self.actor.store, source, workspace, state)
            try:
                download.get_files(parcel := download.parcel(wanted))
                return parcel
            except MissingObjectsError:
                if (state := source.catch_up(before := state, folder)) == before:
                    raise

    def _forget_first(self, parcel: Parcel, wanted: Wanted) -> None:
        """What arrives is without the rows already, so it fits the vault only once that is too."""
        layout, live = self.actor.store.layout, self.actor.store.catalog.tables()
        for name, tombstone in parcel.tombstones.items():
            if (layout.tombstones / f"{name}.json").exists():
                continue
            self.pulled.counts["tombstone"] += 1
            theirs = next((each for each in parcel.tables.values() if tombstone.table_id in each.ids), None)
            ids = set(theirs.ids if theirs else [tombstone.table_id])
            table = next((each for each in live if not ids.isdisjoint(each.ids)), None)
            if (
                not table
                and theirs
                and (table := self.actor.store.catalog.table_named(theirs.name))
                and wanted.only_calls
            ):
                self._refuse_to_erase(tombstone, table.name)
            if table and (rows := apply_tombstone(self.actor, tombstone, table.name).rows):
                self.transfer.notes.append(
                    f'erased {counted(rows, "row")} of "{table.name}", as {tombstone.author} did'
                )
            if parcel.state.is_uploading:  # that push may have brought the rows after the remote was cleared
                parcel.state = parcel.state.but(must_reclaim=True)

    def _refuse_to_erase(self, tombstone: tombstones.Tombstone, name: str) -> None:
        """Someone who asks only for calls does not expect to lose rows of a table that they made apart."""
        if rows := apply_tombstone(self.actor, tombstone, name, dry_run=True).rows:
            raise ArgumentError(
                f"{tombstone.author} has forgotten the keys of {counted(rows, 'row')} that your own "
                f'"{name}" has. If yours are other rows, rename your table first. If they are the same, '
                "a whole pull erases them."
            )

    def settle(self) -> None:
        store = self.actor.store
        store.finish_commit()
        left = shared.unsettled(store.layout)
        for tombstone in tombstones.all_tombstones(store.layout) if left.tombstones else ():
            table = next(
                (each for each in store.catalog.tables() if tombstones.applies(store, tombstone, each)), None
            )
            if table and tombstone.id in left.tombstones:
                apply_tombstone(self.actor, tombstone, table.name)
        for contest in left.contests:
            self.transfer.notes += settle_contest(self.actor, contest)
        disk.remove(store.layout.unsettled)

    def finish(self, summary: list[str], default: str | None) -> None:
        """`default` becomes the default remote, if the vault has none."""
        layout = self.actor.store.layout
        if self.pulled.modules:
            summary.append(
                f"it changed the modules {listed(self.pulled.modules)}, which the next refresh will run"
            )
        with self.operation.commit(notes=(*summary, *dict.fromkeys(self.transfer.notes))) as transaction:
            if default and not layout.default_remote.exists():
                transaction.replace(self.operation.workspace.stage(default.encode()), layout.default_remote)


@contextmanager
def syncing(actor: Actor, kind: str, process_id: str | None, **logged: object) -> Iterator[Sync]:
    with operate(actor, kind, process_id, **logged) as operation, actor.progress(kind) as display:
        operation.lock([_ALONE])
        sync = Sync(actor, operation, Transfer(display), Moved())
        sync.settle()
        yield sync
    actor.announce(operation.info)


def address_of(actor: Actor, remote: Address | None) -> Address:
    if remote is None and (remote := shared.default_remote(actor.store.layout)) is None:
        raise ArgumentError(
            "this vault has no default remote yet; name a folder, or an s3://, gs:// or az:// URL"
        )
    if not isinstance(remote, str | os.PathLike):
        raise ArgumentError(f"a remote is the path of a folder, or a URL, not {type(remote).__name__}")
    return remote


def is_other_vault(address: Address) -> bool:
    return not url_scheme(address) and is_vault(os.path.expanduser(address))


def check_source(address: Address) -> None:
    """Raise unless there is a remote or a vault there."""
    if not is_other_vault(address):
        Remote(address).start()


def table_names(tables: str | Sequence[str] | None) -> list[str] | None:
    if tables is not None and not as_names("tables", tables):
        raise ArgumentError("tables is empty; name some, or leave it out to take them all")
    return None if tables is None else as_names("tables", tables)


def pull(
    actor: Actor,
    remote: Address | None,
    tables: str | Sequence[str] | None,
    only: str | None,
    process_id: str | None,
) -> str:
    if only not in (None, "calls"):
        raise ArgumentError(f'only is "calls" or None, not {shorten(only)}')
    address, wanted = address_of(actor, remote), Wanted(table_names(tables), only is not None)
    with syncing(actor, "pull", process_id, tables=wanted.tables, only=only) as sync:
        layout = actor.store.layout
        source: PullSource = (
            VaultSource(layout, address)
            if is_other_vault(address)
            else RemoteSource(layout, address, sync.transfer, create=False)
        )
        sync.pull(source, wanted)
        summary = f"pulled {sync.pulled} from" if sync.pulled else "nothing new at"
        sync.finish(
            [f"{summary} {source.address}"],
            source.address if source.has_order and wanted == Wanted() else None,
        )
    return sync.operation.id
