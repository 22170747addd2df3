"""Keep a cascade's state as MessagePack: in a file of its own while it runs, and then in the instance."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from tablevault.builders.spec import CascadeOptions
from tablevault.engine.cascade.steps import State, joined
from tablevault.engine.cascade.walk import Walk
from tablevault.engine.run import BuilderRun
from tablevault.errors import FormatError
from tablevault.store import disk
from tablevault.store.instances import Instance
from tablevault.store.parquet import Ranges, read_ranges
from tablevault.store.records import CascadeInfo
from tablevault.values.records import Record

T = TypeVar("T", State, Walk)

_DAMAGED = "the stored state of its cascade is damaged, so rows that it had predicted are audited again"


class _Open(Record, frozen=True):
    """A state that no instance has yet. It outlives its operation, so that any later one goes on with it."""

    version: str
    pool: str
    question: str
    terms: tuple[float, float]
    """The agreement and the confidence that were asked for."""
    operation: str
    checksum: str
    state: bytes


class Keeper:
    def __init__(self, run: BuilderRun, pools: Sequence[str], question: str, options: CascadeOptions) -> None:
        self._run, self._pools, self._question = run, pools, question
        self._terms = options.agreement, options.confidence
        self._path = run.caller.layout.open_cascade(run.table.id, run.job.version, pools[0], question)
        self.earlier: list[CascadeInfo] = []
        """The cascades of the instances whose states were read."""
        self.found_open = False
        """Whether an unfinished run had left a state."""

    def load(self) -> State:
        """The version's own state if it has one, or else another version's."""
        run = self._run
        own = self._read_open(self._path)
        if (only_from := run.records.only_from) is not None:  # earlier answers are not to count
            is_ours = own and own.operation in (run.records.operation, *only_from)
            return decode(own.state, State) if own and is_ours else State()
        finished = self._finished(run.job.version)
        state = next(finished, None)
        if own and own.terms == self._terms:
            return decode(own.state, State)
        if state:
            is_merged = run.previous and run.previous.info.unjoined
            return reduce(joined, finished, state) if is_merged else state
        if own:  # a walk on other terms was left unfinished
            return decode(own.state, State).but(walks=())
        wanted = self._pools[0], self._question, self._terms
        for other in map(self._read_open, self._run.caller.layout.open_cascades(self._run.table.id)):
            if other and (other.pool, other.question, other.terms) == wanted:
                return decode(other.state, State)
        return next(self._finished(None), State())

    def _finished(self, version: str | None) -> Iterator[State]:
        """The states in the table's instances, newest first."""
        store, table, seen = self._run.records.store, self._run.table, set[str]()
        names = reversed(store.catalog.instance_ids(table.id, version))
        for info in filter(None, map(store.catalog.instance, names)):
            for cascade in (each.cascade for each in info.builders if each.pool in self._pools):
                if cascade and cascade.question == self._question and cascade.state not in seen:
                    seen.add(cascade.state)
                    if state := self._read(Instance(store.layout, table, info), cascade):
                        yield state

    def _read(self, instance: Instance, cascade: CascadeInfo) -> State | None:
        try:
            named = read_ranges(cascade.state, instance.path_of).files
            files = list(named.values())[: 1 + len(cascade.walks)]
            first, *walks = (disk.read_checked(instance.path_of(each), each) for each in files)
            state = decode(first, State).but(walks=tuple(decode(each, Walk) for each in walks))
        except (FormatError, FileNotFoundError):
            if instance.folder.is_dir():  # or else it was deleted just now
                self._run.warn(_DAMAGED)
            return None
        self.earlier.append(cascade)
        return state

    def _read_open(self, path: Path) -> _Open | None:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return None
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            found = msgspec.msgpack.decode(data, type=_Open)
            if hashlib.sha256(found.state).hexdigest() == found.checksum:
                self.found_open = True
                return found
        if path == self._path:
            self._run.warn(_DAMAGED)
        return None

    def save(self, state: State) -> None:
        """Durably, so that it is on disk before any of its audits is."""
        run, data = self._run, encode(state)
        operation, checksum = run.records.operation or "", hashlib.sha256(data).hexdigest()
        subject = run.job.version, self._pools[0], self._question, self._terms
        disk.write(self._path, msgspec.msgpack.encode(_Open(*subject, operation, checksum, data)))

    def put(self, state: State, training_calls: Sequence[str]) -> str:
        """For the instance. Each walk is a file of its own, which later instances share."""
        objects = self._run.workspace.objects
        files = list(map(objects.put_bytes, [encode(state.but(walks=())), *map(encode, state.walks)]))
        return objects.put_bytes(msgspec.json.encode(Ranges(1, dict(enumerate([*files, *training_calls])))))


def encode(record: State | Walk) -> bytes:
    return msgspec.msgpack.encode(record, enc_hook=lambda each: (each.dtype.str, each.shape, each.tobytes()))


def decode(data: bytes, kind: type[T]) -> T:
    """Raises `FormatError` if the bytes are not of that kind."""
    try:
        return msgspec.msgpack.decode(data, type=kind, dec_hook=_to_array)
    except msgspec.DecodeError as error:
        raise FormatError(f"the stored state of a cascade is damaged: {error}") from None


def _to_array(_: type, stored: Any) -> Any:
    dtype, shape, data = stored
    return np.frombuffer(data, dtype).reshape(shape)
