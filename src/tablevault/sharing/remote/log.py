"""A remote's marker, and its numbered log. Creating the next entry is the only way to commit."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec

from tablevault.errors import ArgumentError, FormatError, NotFoundError, TableVaultError
from tablevault.store.places.place import Place, RemoteError, TransientError, in_parallel
from tablevault.values.records import Record

FORMAT = 1
MOST_DROPPED = 10_000
_MARKER, _PROBE = "tablevault-remote.json", "probe"
LOG_NAMES = (_MARKER, _PROBE, "log")
_MOST_ENTRY, _MOST_PAYLOAD, _MOST_PACKS = 1 << 20, 1 << 18, 100
_KEY = re.compile(r"log/([0-9]{12})\.json")
_Hex = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16,64}\Z")]
_Number = Annotated[int, msgspec.Meta(ge=0, lt=10**12)]
_Field = Annotated[str, msgspec.Meta(pattern=r"\A[a-z][a-z0-9_]{0,31}\Z")]
_Payload = dict[_Field, _Hex | _Number | bool | list[_Hex]]
_Pack = Annotated[str, msgspec.Meta(pattern=r"\Aobjects/[0-9a-f]{64}-[0-9]{1,4}\.pack\Z")]
Pack = tuple[str, int]
"""Its key and its size."""
_Record = TypeVar("_Record")


class BehindError(TableVaultError):
    """The log has entries that the writer has not read, so nothing was committed. Read them and try again."""


class ReplacedError(FormatError):
    """The remote no longer has the entry that was last read from it."""


class LogPosition(msgspec.Struct, frozen=True):
    """An entry of one remote's log. Number 0 is the marker, so each hash depends on the remote's id."""

    number: _Number
    hash: _Hex


class LogEntry(Record, frozen=True):
    position: LogPosition
    payload: dict[str, Any] | None
    """None in a sweep: an entry that only announces which files are to be deleted."""
    packs: dict[str, int] = {}
    """The size of each pack that was uploaded for it, by key. They spare a reader the listing of all."""


class _FormatHeader(msgspec.Struct, frozen=True):
    format: Annotated[int, msgspec.Meta(ge=1, lt=10**6)]


class _Marker(_FormatHeader, frozen=True):
    id: _Hex


class _Stored(_Marker, frozen=True):
    number: _Number
    previous: _Hex
    last_sweep: LogPosition | None
    drop: list[_Hex]
    payload: _Payload | None
    packs: dict[_Pack, _Number] = {}


class Base(Record, frozen=True):
    """An entry to append to, as checked just now."""

    position: LogPosition
    last_sweep: LogPosition | None
    dropped: frozenset[str]
    """The files of the last sweep, which may not all be deleted yet. Those of earlier sweeps are gone."""


class Log:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._is_probed = False

    def start(self, *, create: bool) -> tuple[str, LogPosition]:
        """The remote's id, and the position before its first entry."""
        data = self._place.get(_MARKER, _MOST_ENTRY)
        if data is None and not create:
            remedy = "check the address, or push to it by name first"
            raise NotFoundError(f"there is no remote at {self._place.name}; {remedy}")
        if data is None and all(each.key == _PROBE for each in self._place.listing(first=2)):
            self.probe()
            data = self._create(_MARKER, msgspec.json.encode(_Marker(FORMAT, secrets.token_hex(16))))
        # Other files are there. They are a remote's only if another writer has just made it.
        if data is None and (data := self._place.get(_MARKER, _MOST_ENTRY)) is None:
            message = f"{self._place.name} has other files and is not a remote; name a new or empty folder"
            raise ArgumentError(message)
        return self._decoded(_MARKER, data, _Marker).id, _position(0, data)

    def exists(self) -> bool:
        """False also if the place may not be read, as with credentials for one prefix below it."""
        with suppress(RemoteError):
            return self._place.size(_MARKER) is not None
        return False

    def read(self, after: LogPosition) -> list[LogEntry]:
        """The entries that follow `after`. Finding that there is none takes two requests."""
        self._stored_at(after)
        keys, entries = map(_key, range(after.number + 1, self._last_number(after) + 1)), []
        for data in in_parallel(lambda key: self._place.get(key, _MOST_ENTRY), keys):
            key = _key(after.number + 1)
            if data is None:
                raise self._damaged(key, "it is missing, and later entries are there")
            stored = self._decoded(key, data, _Stored)
            if (stored.number, stored.previous) != (after.number + 1, after.hash):
                raise self._damaged(key, "it does not follow from the entry before it")
            after = _position(stored.number, data)
            entries.append(LogEntry(after, stored.payload, stored.packs))
        return entries

    def _last_number(self, known: LogPosition) -> int:
        """A listing, unlike asking for the next number, also shows entries beyond a gap."""
        keys = (_KEY.fullmatch(each.key) for each in self._place.listing("log", after=_key(known.number)))
        return max((int(found[1]) for found in keys if found), default=known.number)

    def base(self, after: LogPosition) -> Base:
        """Check that an entry may follow `after`. Raises `BehindError` if one does already."""
        stored = self._stored_at(after)
        self.check_is_last(after)
        self.probe()
        if stored and stored.drop:
            return Base(after, after, frozenset(stored.drop))
        sweep = self._stored_at(stored.last_sweep) if stored and stored.last_sweep else None
        return Base(after, stored.last_sweep if stored else None, frozenset(sweep.drop if sweep else ()))

    def check_is_last(self, position: LogPosition) -> None:
        if self._last_number(position) > position.number:
            raise BehindError(f"{self._place.name} has new entries; read them, then try again")

    def append(
        self, base: Base, payload: dict[str, Any] | None, drop: Sequence[str] = (), packs: Sequence[Pack] = ()
    ) -> Base:
        """Commit the entry after `base`, or raise `BehindError` if another writer did."""
        number, named = base.position.number + 1, dict(packs[:_MOST_PACKS])
        facts = number, base.position.hash, base.last_sweep, [*drop], payload, named
        data = msgspec.json.encode(_Stored(FORMAT, secrets.token_hex(16), *facts))
        if self._create(_key(number), data) != data:
            raise BehindError(f"{self._place.name} has new entries; read them, then try again")
        position = _position(number, data)
        return Base(position, position, frozenset(drop)) if drop else base.but(position=position)

    def probe(self) -> None:
        """Refuse a store that lets one key be created twice: writers would overwrite each other's commits."""
        if not self._is_probed and all(self._place.put_if_absent(_PROBE, b"probe\n") for _ in range(2)):
            problem = f"{self._place.name} ignores put-if-absent, so two pushes at once could lose work"
            raise RemoteError(f"{problem}. Use a store that has conditional writes, or a folder.")
        self._is_probed = True

    def _create(self, key: str, data: bytes) -> bytes:
        """What the key holds in the end. Neither an error nor a refusal proves that our write failed."""
        failure: TransientError | None = None
        for _ in range(3):
            try:
                if self._place.put_if_absent(key, data):
                    return data
            except TransientError as error:
                failure = error
            try:
                if (found := self._place.get(key, _MOST_ENTRY)) is not None:
                    return found
            except TransientError as error:
                failure = error
            if failure:
                break
        problem = f"{self._place.name_of(key)} may or may not have been written; the next try will find out"
        cause = failure or "the store says that it exists, and does not give it"
        raise TransientError(f"{problem}. The cause: {cause}")

    def _stored_at(self, position: LogPosition) -> _Stored | None:
        key = _key(position.number) if position.number else _MARKER
        data = self._place.get(key, _MOST_ENTRY)
        if data is None or _position(position.number, data) != position:
            self.start(create=False)  # no remote at all, or a newer one, is the better explanation
            why = f"its log no longer has entry {position.number} as it was last read"
            raise ReplacedError(f"{self._place.name} was replaced or cut short: {why}")
        return self._decoded(key, data, _Stored) if position.number else None

    def _decoded(self, key: str, data: bytes, kind: type[_Record]) -> _Record:
        try:
            if (found := msgspec.json.decode(data, type=_FormatHeader).format) > FORMAT:
                versions = f"remote format {found}, and this release reads up to {FORMAT}"
                raise FormatError(f"{self._place.name} has {versions}; upgrade TableVault")
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            raise self._damaged(key, "it is not the record that belongs there") from None

    def _damaged(self, key: str, why: str) -> FormatError:
        return FormatError(f"{self._place.name_of(key)} is damaged: {why}. Restore it, or use a new remote.")


def check_payload(payload: object) -> None:
    try:
        size = len(msgspec.json.encode(msgspec.convert(payload, _Payload)))
    except msgspec.ValidationError:
        raise ArgumentError(
            "a log entry can never be erased, so its payload is a dict of only field names, hashes and "
            "numbers; put text in an object"
        ) from None
    if size > _MOST_PAYLOAD:
        raise ArgumentError(f"a payload is at most {_MOST_PAYLOAD:,} bytes; put more in an object")


def _key(number: int) -> str:
    return f"log/{number:012}.json"


def _position(number: int, data: bytes) -> LogPosition:
    return LogPosition(number, hashlib.sha256(data).hexdigest())
