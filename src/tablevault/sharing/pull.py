"""`pull`: take in what a remote, or another vault, has that this vault lacks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from tablevault.errors import ArgumentError, NotFoundError, StorageError, counted
from tablevault.provenance.actor import Actor
from tablevault.sharing.items import encode
from tablevault.sharing.merging.merge import settle_contest
from tablevault.sharing.receiving.download import Download, Parcel, Wanted
from tablevault.sharing.receiving.instances import archive_and_erase
from tablevault.sharing.receiving.receiving import receive
from tablevault.sharing.remote.objects import MissingObjectsError
from tablevault.sharing.remote.remote import Remote
from tablevault.sharing.sources import Address, Moved, PullSource, RemoteSource, VaultSource, listed
from tablevault.store import disk, shared, tombstones
from tablevault.store.instances import instance_by_id
from tablevault.store.layout import is_vault
from tablevault.store.names import Names, as_names, check_text, url_scheme
from tablevault.store.places.place import OnProgress
from tablevault.store.records import Lock, Tally
from tablevault.store.shared import RemoteState
from tablevault.values.records import Mutable
from tablevault.values.text import shorten
from tablevault.writes.forget.forget import apply_tombstones, finish_forgetting
from tablevault.writes.forget.losses import ForgetScope
from tablevault.writes.forget.strangers import refuse_to_erase_strangers
from tablevault.writes.protocol import Operation, operate

_ALONE = Lock("vault's", "push and pull")


class Sync(Mutable):
    """One push or pull."""

    actor: Actor
    operation: Operation
    show: OnProgress
    pulled: Moved = msgspec.field(default_factory=Moved)
    notes: list[str] = []
    """What the user should know besides the counts."""

    def save(self, state: RemoteState) -> RemoteState:
        disk.write(shared.state_file(self.actor.store.layout, state.address), encode(state))
        return state

    def pull(self, source: PullSource, wanted: Wanted) -> RemoteState:
        """Bring the vault up to date with `source`, and merge. Gives what is then known of it."""
        store = self.actor.store
        self.operation.workspace.objects.unpin()  # of a push that was behind
        known = shared.remote_state(store.layout, source.address)
        download, parcel = self._download(source, known, wanted)
        self.settle(download)
        state = parcel.state
        if state.number != known.number or not source.has_order:
            unpushed = (e.id for e in store.catalog.segments() if f"segment/{e.id}" not in state.items)
            parcel.state = state = state.but(seen={e: known.seen.get(e, known.number) for e in unpushed})
        if not parcel.items:
            return state if state == known else self.save(state)
        self._forget_first(parcel, wanted)
        state = receive(self.operation, parcel, self.pulled, self.notes)
        self.settle(download)
        return state

    def _download(self, source: PullSource, known: RemoteState, wanted: Wanted) -> tuple[Download, Parcel]:
        """Again, if someone removed objects from the remote meanwhile."""
        (folder := self.operation.workspace.scratch()).mkdir()
        state = source.catch_up(known, folder)
        while True:
            download = Download(self.actor.store, source, self.operation.workspace, state)
            try:
                return download, download.parcel(wanted)
            except MissingObjectsError:
                if (state := source.catch_up(before := state, folder)) == before:
                    raise

    def _forget_first(self, parcel: Parcel, wanted: Wanted) -> None:
        """What arrives is without the rows already, so it fits the vault only once that is too."""
        store, new = self.actor.store, []
        tables = store.catalog.tables(deleted_too=True)
        for name, tombstone in parcel.tombstones.items():
            if (store.layout.tombstones / f"{name}.json").exists():
                continue
            theirs = next((each for each in parcel.tables.values() if tombstone.table_id in each.ids), None)
            ids = set(theirs.ids if theirs else [tombstone.table_id])
            own = [each for each in tables if not ids.isdisjoint(each.ids)]
            if own and tombstone.table_id not in own[0].ids:
                tombstone = tombstone.but(table_id=own[0].id)
            elif theirs and not own:
                tombstone = tombstone.but(table=theirs.name)
                if wanted.only_calls:
                    self._refuse_to_erase(tombstone)
            new.append(tombstone)
        if not new:
            return
        states = (parcel.state, *shared.known_remotes(store.layout))
        refuse_to_erase_strangers(store, new, {item for each in states for item in each.items})
        self.pulled.counts["forgetting"] += len(new)
        if (found := apply_tombstones(self.actor, new, ForgetScope())).rows:
            authors = listed({each.author for each in new})
            self.notes.append(f'erased {counted(found.rows, "row")} of "{found.table}", as {authors} did')
        for name, loss in found.tables.items():
            if loss.corrections or loss.unused_calls:
                self.notes.append(f'with the forgotten rows, "{name}" lost {loss}')
        self.notes += found.notes
        if parcel.state.is_uploading:  # that push may have brought the rows after the remote was cleared
            parcel.state = parcel.state.but(must_reclaim=True)

    def _refuse_to_erase(self, tombstone: tombstones.Tombstone) -> None:
        """Someone who asks only for calls does not expect to lose rows of a table that they made apart."""
        if rows := apply_tombstones(self.actor, [tombstone], ForgetScope(), dry_run=True).rows:
            raise ArgumentError(
                f"{tombstone.author} has forgotten the keys of {counted(rows, 'row')} that your own "
                f'"{tombstone.table}" has. If yours are other rows, rename your table first. '
                "If they are the same, a whole pull erases them."
            )

    def settle(self, download: Download) -> None:
        """Do what follows a pull's commit: this one's, or that of one which was killed."""
        store = self.actor.store
        store.finish_commit()
        self.notes += finish_forgetting(self.actor, download.rested_on)
        left = shared.unsettled(store.layout)
        for contest in left.contests:
            self.notes += settle_contest(self.actor, contest, download.borrow)
        for instance in filter(None, (instance_by_id(store, each) for each in left.deletions)):
            if not instance.archived:
                with store.transaction() as transaction:
                    archive_and_erase(self.operation, transaction, instance)
        disk.remove(store.layout.unsettled)

    def finish(self, summary: list[str], default: str | None) -> None:
        """`default` becomes the default remote, if the vault has none."""
        layout = self.actor.store.layout
        if self.pulled.modules:
            changed = listed(self.pulled.modules)
            summary.append(f"it changed the modules {changed}, which the next refresh will run")
        with self.operation.commit(notes=(*summary, *dict.fromkeys(self.notes))) as transaction:
            if default and not layout.default_remote.exists():
                transaction.replace(self.operation.workspace.stage(default.encode()), layout.default_remote)


@contextmanager
def syncing(actor: Actor, kind: str, process_id: str | None, **logged: object) -> Iterator[Sync]:
    with operate(actor, kind, process_id, **logged) as operation, actor.progress(kind) as display:
        operation.lock([_ALONE])
        yield Sync(actor, operation, lambda done, total: display(Tally(moved=(done, total))))
    actor.announce(operation.info)


def address_of(actor: Actor, remote: Address | None) -> Address:
    if remote is None and (remote := shared.default_remote(actor.store.layout)) is None:
        message = "this vault has no default remote yet; name a folder, or an s3://, gs:// or az:// URL"
        raise ArgumentError(message)
    if not isinstance(remote, str | os.PathLike):
        raise ArgumentError(f"a remote is the path of a folder, or a URL, not {type(remote).__name__}")
    return remote


def is_other_vault(address: Address) -> bool:
    return not url_scheme(address) and is_vault(os.path.expanduser(address))


def check_source(address: Address) -> None:
    """Raise unless there is a remote or a vault there."""
    if not is_other_vault(address):
        Remote(address).start()


def table_names(tables: Names) -> list[str] | None:
    if tables is not None and not as_names("tables", tables):
        raise ArgumentError("tables is empty; name some, or leave it out to take them all")
    return None if tables is None else as_names("tables", tables)


def pull(
    actor: Actor, remote: Address | None, tables: Names, only: str | None, process_id: str | None
) -> str:
    if only not in (None, "calls"):
        raise ArgumentError(f'only is "calls" or None, not {shorten(only)}')
    address, wanted = address_of(actor, remote), Wanted(table_names(tables), only is not None)
    with syncing(actor, "pull", process_id, tables=wanted.tables, only=only) as sync:
        source: PullSource
        if is_other_vault(address):
            source = VaultSource(actor.store.layout, address)
        else:
            source = RemoteSource(actor.store.layout, address, sync.show, create=False)
        sync.pull(source, wanted)
        summary = f"pulled {sync.pulled} from" if sync.pulled else "nothing new at"
        is_whole = source.has_order and wanted == Wanted()
        sync.finish([f"{summary} {source.address}"], source.address if is_whole else None)
    return sync.operation.id


def pull_for_condition(actor: Actor, name: str, *, dry_run: bool) -> list[str]:
    """A `forget`'s condition is never stored, so the rows that others have pushed must be here to meet it."""
    layout, table = actor.store.layout, actor.store.catalog.table_named(check_text("table_name", name))
    default, keys = shared.default_remote(layout), [f"table/{each}" for each in table.ids] if table else []
    sharing = (e.address for e in shared.known_remotes(layout) if e.id and e.items.keys() & keys)
    addresses = [default] if default else list(sharing)
    if dry_run or not table:
        return [f"forget pulls from {a} first, so rows that others have pushed may go too" for a in addresses]
    for address in addresses:
        try:
            pull(actor, address, None if default else name, None, None)
        except (NotFoundError, StorageError) as error:
            why = f"where= must see the rows that others have pushed, and {error}"
            raise type(error)(f"nothing was forgotten: {why}. Try again, or give the rows' keys.") from None
    return []
