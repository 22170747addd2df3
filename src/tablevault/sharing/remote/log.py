"""A remote's marker, and its numbered log. Creating the next entry is the only way to commit."""

import hashlib
import math
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

import msgspec

from tablevault.errors import ArgumentError, FormatError, NotFoundError, TableVaultError
from tablevault.store.places.place import Place, RemoteError, TransientError, in_parallel

FORMAT = 1
MOST_DROPPED = 10_000
_MARKER, _PROBE = "tablevault-remote.json", "probe"
LOG_NAMES = (_MARKER, _PROBE, "log")
_MOST_ENTRY, _MOST_PAYLOAD, _DEEPEST = 1 << 20, 1 << 18, 16
_KEY = re.compile(r"log/([0-9]{12})\.json")
_HEX, _FIELD = re.compile(r"[0-9a-f]{16,64}"), re.compile(r"[a-z][a-z0-9_]{0,31}")
_Hex = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16,64}\Z")]
_Number = Annotated[int, msgspec.Meta(ge=0, lt=10**12)]
_Record = TypeVar("_Record")


class BehindError(TableVaultError):
    """The log has entries that the writer has not read, so nothing was committed. Read them and try again."""


class ReplacedError(FormatError):
    """The remote no longer has the entry that was last read from it."""


class LogPosition(msgspec.Struct, frozen=True):
    """An entry of one remote's log. Number 0 is the marker, so each hash depends on the remote's id."""

    number: _Number
    hash: _Hex


@dataclass(frozen=True)
class LogEntry:
    position: LogPosition
    payload: dict[str, Any] | None
    """None in a sweep: an entry that only announces which files are to be deleted."""


class _FormatHeader(msgspec.Struct, frozen=True):
    format: Annotated[int, msgspec.Meta(ge=1, lt=10**6)]


class _Marker(_FormatHeader, frozen=True):
    id: _Hex


class _Stored(_Marker, frozen=True):
    number: _Number
    previous: _Hex
    last_sweep: LogPosition | None
    drop: list[_Hex]
    payload: dict[str, Any] | None


@dataclass(frozen=True)
class Base:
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
            raise NotFoundError(
                f"there is no remote at {self._place.name}; check the address, or push to it by name first"
            )
        if data is None and all(each.key == _PROBE for each in self._place.listing(first=2)):
            self.probe()
            data = self._create(_MARKER, msgspec.json.encode(_Marker(FORMAT, secrets.token_hex(16))))
        # Other files are there. They are a remote's only if another writer has just made it.
        if data is None and (data := self._place.get(_MARKER, _MOST_ENTRY)) is None:
            raise ArgumentError(
                f"{self._place.name} has other files and is not a remote; name a new or empty folder"
            )
        return self._decoded(_MARKER, data, _Marker).id, _position(0, data)

    def exists(self) -> bool:
        """False also if the place may not be read, as with credentials for one prefix below it."""
        with suppress(RemoteError):
            return self._place.size(_MARKER) is not None
        return False

    def read(self, after: LogPosition) -> Iterator[LogEntry]:
        """The entries that follow `after`. Finding that there is none takes two requests."""
        self._stored_at(after)
        # A listing, unlike asking for the next number, also shows entries beyond a gap.
        keys = (_KEY.fullmatch(each.key) for each in self._place.listing("log", after=_key(after.number)))
        return self._following(after, max((int(found[1]) for found in keys if found), default=0))

    def base(self, after: LogPosition) -> Base:
        """Check that an entry may follow `after`. Raises `BehindError` if one does already."""
        stored = self._stored_at(after)
        self.check_is_last(after)
        self.probe()
        if stored and stored.drop:
            return Base(after, after, frozenset(stored.drop))
        if stored is None or stored.last_sweep is None:
            return Base(after, None, frozenset())
        sweep = self._stored_at(stored.last_sweep)
        return Base(after, stored.last_sweep, frozenset(sweep.drop if sweep else ()))

    def check_is_last(self, position: LogPosition) -> None:
        if any(_KEY.fullmatch(each.key) for each in self._place.listing("log", after=_key(position.number))):
            raise self._behind()

    def append(self, base: Base, payload: dict[str, Any] | None, drop: Sequence[str] = ()) -> Base:
        """Commit the entry after `base`, or raise `BehindError` if another writer did."""
        number, previous = base.position.number + 1, base.position.hash
        stored = _Stored(FORMAT, secrets.token_hex(16), number, previous, base.last_sweep, [*drop], payload)
        data = msgspec.json.encode(stored)
        if self._create(_key(number), data) != data:
            raise self._behind()
        position = _position(number, data)
        return Base(position, position, frozenset(drop)) if drop else replace(base, position=position)

    def probe(self) -> None:
        """Refuse a store that lets one key be created twice: writers would overwrite each other's commits."""
        if not self._is_probed and all(self._place.put_if_absent(_PROBE, b"probe\n") for _ in range(2)):
            raise RemoteError(
                f"{self._place.name} ignores put-if-absent, so two pushes at once could lose work. "
                "Use a store that has conditional writes, or a folder."
            )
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
        raise TransientError(
            f"{self._place.name_of(key)} may or may not have been written; the next try will find out. "
            f"The cause: {failure or 'the store says that it exists, and does not give it'}"
        )

    def _following(self, last: LogPosition, end: int) -> Iterator[LogEntry]:
        keys = map(_key, range(last.number + 1, end + 1))
        for data in in_parallel(lambda key: self._place.get(key, _MOST_ENTRY), keys):
            key = _key(last.number + 1)
            if data is None:
                raise self._damaged(key, "it is missing, and later entries are there")
            stored = self._decoded(key, data, _Stored)
            if (stored.number, stored.previous) != (last.number + 1, last.hash):
                raise self._damaged(key, "it does not follow from the entry before it")
            if not _is_textless(stored.payload):
                raise self._damaged(key, "it holds more than hashes and numbers")
            yield LogEntry(last := _position(stored.number, data), stored.payload)

    def _stored_at(self, position: LogPosition) -> _Stored | None:
        key = _key(position.number) if position.number else _MARKER
        data = self._place.get(key, _MOST_ENTRY)
        if data is None or _position(position.number, data) != position:
            self.start(create=False)  # no remote at all, or a newer one, is the better explanation
            raise ReplacedError(
                f"{self._place.name} was replaced or cut short: its log no longer has "
                f"entry {position.number} as it was last read"
            )
        return self._decoded(key, data, _Stored) if position.number else None

    def _decoded(self, key: str, data: bytes, kind: type[_Record]) -> _Record:
        try:
            if (found := msgspec.json.decode(data, type=_FormatHeader).format) > FORMAT:
                raise FormatError(
                    f"{self._place.name} has remote format {found}, and this release reads up to {FORMAT}; "
                    "upgrade TableVault"
                )
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            raise self._damaged(key, "it is not the record that belongs there") from None

    def _damaged(self, key: str, why: str) -> FormatError:
        return FormatError(f"{self._place.name_of(key)} is damaged: {why}. Restore it, or use a new remote.")

    def _behind(self) -> BehindError:
        return BehindError(f"{self._place.name} has new entries; read them, then try again")


def check_payload(payload: object) -> None:
    if not isinstance(payload, dict) or not _is_textless(payload):
        raise ArgumentError(
            "a log entry can never be erased, so its payload is a dict of only field names, hashes and "
            "numbers; put text in an object"
        )
    if len(msgspec.json.encode(payload)) > _MOST_PAYLOAD:
        raise ArgumentError(
            f"a log entry's payload is at most {_MOST_PAYLOAD:,} bytes; put more in an object"
        )


def _is_textless(value: object, depth: int = 0) -> bool:
    if isinstance(value, dict):
        if not all(isinstance(key, str) and (_FIELD.fullmatch(key) or _HEX.fullmatch(key)) for key in value):
            return False
        value = list(value.values())
    if isinstance(value, list | tuple):
        return depth < _DEEPEST and all(_is_textless(each, depth + 1) for each in value)
    if isinstance(value, str):
        return bool(_HEX.fullmatch(value))
    if isinstance(value, int):
        return abs(value) < 2**63
    return value is None or (isinstance(value, float) and math.isfinite(value))


def _key(number: int) -> str:
    return f"log/{number:012}.json"


def _position(number: int, data: bytes) -> LogPosition:
    return LogPosition(number, hashlib.sha256(data).hexdigest())
