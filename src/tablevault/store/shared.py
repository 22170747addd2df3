"""What a vault remembers of each remote, and of the merges that a pull has still to make."""

import hashlib
from pathlib import Path
from typing import Literal

from tablevault.store.layout import Layout
from tablevault.store.parquet import read_record
from tablevault.values.records import Record

Kind = Literal["table", "instance", "segment", "corrections", "operation", "module", "tombstone"]


class Item(Record, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One shared thing. It holds only names and hashes, since a remote keeps it for ever."""

    kind: Kind
    id: str
    record: str | None
    """The checksum of the object that describes it. None once it is removed."""
    table: str = ""
    """An id of the table that it belongs to."""
    seen: int = 0
    """Of a segment: the last entry of the log that its vault had pulled when the calls were made."""
    entry: int = 0
    """The entry that first brought it."""

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.id}"


class Taken(Record, frozen=True, gc=False):
    """An item that this vault has pulled or pushed."""

    record: str | None
    stamp: str | None
    """Stands for the state that it then had here. Another stamp means that there is news to push."""


class RemoteState(Record, frozen=True, kw_only=True):
    address: str
    id: str = ""
    number: int = 0
    hash: str = ""
    """With `number`: the last entry that was read."""
    items: dict[str, Item] = {}
    """All that the remote holds as of that entry, in the order of their first pushes."""
    taken: dict[str, Taken] = {}
    seen: dict[str, int] = {}
    """For each segment that is not pushed and is older than the last pull: its `Item.seen`."""
    is_uploading: bool = False
    """A push may have uploaded objects that no entry names."""
    must_reclaim: bool = False
    """The remote may still hold something that was deleted or forgotten."""
    is_thorough: bool = False
    """Nothing that it holds is covered by one of its tombstones. Release 0.2.0 did not see to that."""


class Contest(Record, frozen=True):
    """A version of which both sides made instances."""

    table_id: str
    version: str
    base: str | None
    """The last instance that both had. It may be deleted."""
    ours: str
    theirs: str
    operations: tuple[str, ...] = ()
    """Those that made either side's instances since."""


class Unsettled(Record, frozen=True, kw_only=True):
    """What a pull does after its commit. If it is killed first, the next push or pull does."""

    arrived: tuple[str, ...] = ()
    """The ids of the instances, segments and operations that came."""
    tombstones: tuple[str, ...] = ()
    """Those that their source lacked."""
    checks: tuple[str, ...] = ()
    """The tombstones that it had, and may have applied only in part."""
    contests: tuple[Contest, ...] = ()
    deletions: tuple[str, ...] = ()
    """Instances that the other side deleted, and that the merges still need."""


def remote_folder(layout: Layout, address: str) -> Path:
    return layout.remotes / hashlib.sha256(address.encode(errors="replace")).hexdigest()[:16]


def state_file(layout: Layout, address: str) -> Path:
    return remote_folder(layout, address) / "state.json"


def remote_state(layout: Layout, address: str) -> RemoteState:
    path = state_file(layout, address)
    return read_record(path, RemoteState) if path.exists() else RemoteState(address=address)


def unsettled(layout: Layout) -> Unsettled:
    return read_record(layout.unsettled, Unsettled) if layout.unsettled.exists() else Unsettled()


def default_remote(layout: Layout) -> str | None:
    return layout.default_remote.read_text("utf-8") if layout.default_remote.exists() else None


def known_remotes(layout: Layout) -> list[RemoteState]:
    return [read_record(path, RemoteState) for path in sorted(layout.remotes.glob("*/state.json"))]
