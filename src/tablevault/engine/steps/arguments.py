"""A builder's inputs, resolved for some rows: the arguments and the key of each call."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product, repeat
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from tablevault.builders.builder import Builder, located
from tablevault.builders.earlier_releases import has_misread_encoding, has_misread_markup, reader_2_arguments
from tablevault.builders.references import syntax
from tablevault.builders.references.compound import Collection, Joined
from tablevault.builders.references.resolve import Resolver, Use
from tablevault.builders.references.resolved import CallPlace, Cells, Fixed, Resolved
from tablevault.builders.references.source import Source
from tablevault.engine.mistakes import refuse_words_for_no
from tablevault.engine.run import BuilderRun, Run
from tablevault.engine.steps.reuse import ReusableCalls
from tablevault.errors import FormatError
from tablevault.store.calls import Keys, key_array
from tablevault.store.instances import instance_by_id
from tablevault.values import hashing
from tablevault.values.column import CHUNK, AnyColumn, Rows, chunks, positions
from tablevault.values.keys import find_rows
from tablevault.values.plain import Failure
from tablevault.values.records import Mutable


class Arguments:
    def __init__(self, builder: Builder, resolver: Resolver, rows: Rows) -> None:
        """`rows` are consecutive."""
        self._builder, self.rows = builder, rows
        self.resolved: dict[str, Resolved] = {}
        self.uses: list[tuple[str, Use]] = []
        self.problems: dict[int, Failure] = {}
        self._varying = {each.name for each in builder.inputs if syntax.varies(each.part)}
        for each in builder.inputs:
            resolver.uses.clear()
            with located(builder.file, *each.place):
                resolved = self.resolved[each.name] = resolver.resolve(each.part, rows)
            self.uses += [(each.field, use) for use in resolver.uses]
            self.problems = resolved.problems | self.problems
        if name := builder.spec.file_field:
            self._send_artifacts(name)
        self.blank: set[int] = set()
        """The rows that `when` leaves null."""
        self.when: Resolved | None = None
        if builder.when:
            resolver.uses.clear()
            with located(builder.file, "when"):
                self.when = resolver.resolve(builder.when.part, rows)
            self.uses += [("when", use) for use in resolver.uses]
        self.has_paths = any(resolved.has_paths for resolved in self.resolved.values())

    def _send_artifacts(self, name: str) -> None:
        """A model can do nothing with a path. So a text gets the file's name, and `name` gets the file."""
        files = [self.resolved[name]] if name in self.resolved else []
        for text in [self.resolved[each] for each in self._builder.spec.text_fields if each in self.resolved]:
            if isinstance(text, Joined) and (more := text.name_artifacts()):
                self.resolved[name] = Collection(len(self.rows), files := files + more)

    def apply_when(self, among: Rows) -> None:
        """Find which of these rows `when` leaves null."""
        if (when := self.when) is None:
            return
        for at, value in _conditions(when, among):
            if at not in when.problems and not (len(value) if isinstance(value, np.ndarray) else value):
                self.blank.add(at)
            elif type(value) is str:
                with located(self._builder.file):
                    refuse_words_for_no([value])
        self.problems = {at: why for at, why in self.problems.items() if at not in self.blank} | when.problems

    def keys(self, scope: "KeyScope", among: Rows | None = None) -> Keys:
        """The call key of each row, or of those `among`."""
        more = scope.more_arguments
        resolved = self.resolved | {name: Fixed(len(self.rows), each) for name, each in more.items()}
        names = sorted(resolved) if more else self._names
        names = [name for name in names if name != self._builder.spec.judging_input]
        among = positions(len(self.rows)) if among is None else among
        # In a batch, an argument that varies arrives as a list and one that does not as itself.
        lists = sorted(self._varying) if self._builder.return_type == "batch" else None
        head = bytes.fromhex(hashing.digest([scope.pool, names, lists]))
        keys = np.empty((len(among), hashing.KEY_BYTES), np.uint8)
        for start in range(0, len(among), CHUNK):
            at = among[start : start + CHUNK]
            row_key = [column.tokens(self.rows[at]) for column in scope.row_key]
            tokens = [self._tokens(resolved[name], at) for name in names]
            facts = zip(repeat(head, len(at)), *tokens, *row_key, strict=True)
            keys[start : start + CHUNK] = hashing.digest_each(facts)
        return keys

    @property
    def _names(self) -> list[str]:
        sees_order = self._builder.code and self._builder.code.sees_order
        return list(self.resolved) if sees_order else sorted(self.resolved)

    def identity(self, at: Rows) -> Any:
        """As `Resolved.identity`, for all the arguments and the condition."""
        parts = [self.resolved[name].identity(at) for name in self._names]
        parts += [self.when.identity(at)] if self.when else []
        return [self._names, sorted(self._varying), parts] if all(parts) else None

    def _tokens(self, resolved: Resolved, at: Rows) -> Iterable[Any]:
        code = self._builder.code
        if isinstance(resolved, Cells) and resolved.has_paths and code and code.ignores_names:
            by_content = CallPlace(lambda file: file.checksum + os.path.splitext(file.name)[1].lower())
            return map(hashing.opaque_token, resolved.values(at, by_content))
        return resolved.tokens(at)

    def each(self, at: Rows, delivery: CallPlace) -> Iterable[dict[str, Any]]:
        """The arguments of one call for each of these rows."""
        names = list(self.resolved)
        values = [resolved.values(at, delivery) for resolved in self.resolved.values()]
        if len(names) == 1:
            name = names[0]
            return ({name: value} for value in values[0])
        if not names:
            return ({} for _ in at)
        return (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))

    def of(self, rows: Sequence[int], delivery: CallPlace) -> dict[str, Any]:
        """The arguments of one call: for one of the instance's rows, or for a batch of them."""
        at = np.array(rows, np.int64) - self.rows[0]
        if self._builder.return_type != "batch":
            return next(iter(self.each(at, delivery)))
        return {
            name: list(each.values(at, delivery))
            if name in self._varying
            else next(iter(each.values(at[:1], delivery)))
            for name, each in self.resolved.items()
        }

    def null_prompts(self) -> tuple[int, int]:
        """How many rows have a null written into their text, and how many others put only empty text in."""
        texts = {name: each for name, each in self.resolved.items() if isinstance(each, Joined)}
        if not texts:
            return 0, 0
        nulls = np.any([each.nulls() for each in texts.values()], axis=0)
        empty = np.zeros(len(self.rows), bool)
        if not self._varying.isdisjoint(texts):
            empty = np.all([self.resolved[name].blanks() for name in self._varying], axis=0) & ~nulls
        unasked = {*self.problems, *self.blank}
        first, second = (len(set(np.flatnonzero(mask).tolist()) - unasked) for mask in (nulls, empty))
        return first, second


def _conditions(when: Resolved, among: Rows) -> Iterator[tuple[int, Any]]:
    if isinstance(when, Cells):
        values = (value for at in chunks(among) for value in when.values(at, CallPlace()))
        return zip(among.tolist(), values, strict=True)
    every = when.column(CallPlace()).values()
    return ((at, every[at % len(every)]) for at in among.tolist())


def key_bytes(keys: Keys) -> list[bytes]:
    return np.ascontiguousarray(keys).view(f"V{hashing.KEY_BYTES}").ravel().tolist()  # type: ignore[no-any-return]


class Repeats:
    """For a table with no primary key: the scope of a call is its place among those with its arguments."""

    def __init__(self) -> None:
        self._seen: Counter[bytes] = Counter()

    def numbered(self, keys: Keys) -> Keys:
        """Takes the keys of all rows at once, or of one row after another."""
        places = self._places(keys)
        keys = keys.copy()
        if len(later := np.flatnonzero(places)):
            pairs = zip(key_bytes(keys[later]), places[later].tolist(), strict=True)
            keys[later] = hashing.digest_each(pairs)
        return keys

    def _places(self, keys: Keys) -> Rows:
        if len(keys) == 1:
            self._seen[key := keys.tobytes()] += 1
            return np.array([self._seen[key] - 1], np.int64)
        codes = key_array(keys).dictionary_encode().indices.to_numpy()
        order = np.argsort(codes, kind="stable")
        places = np.empty(len(codes), np.int64)
        places[order] = positions(len(codes)) - np.searchsorted(codes[order], codes[order])
        return places


class KeyScope(Mutable):
    pool: str
    row_key: Sequence[AnyColumn] = ()
    more_arguments: Mapping[str, int] = {}
    """For the key that a call would have with these arguments too."""
    repeats: Repeats = msgspec.field(default_factory=Repeats)


class CallKeys:
    """Stored keys never change. So after a rename, or a key in a new type, the old keys are tried too."""

    def __init__(self, run: BuilderRun, own: Source) -> None:
        self.pools = run.records.pools(run.step, run.steps)
        is_shared = run.builder.cache == "shared"
        self.counts_repeats = not is_shared and not own.primary_key
        key = [] if is_shared else own.key_columns
        spellings = [key, *(_former_keys(run, key) if key and not run.table.has_side_effects else ())]
        self._scopes = [KeyScope(pool, each) for pool in self.pools for each in spellings]
        earlier, code = run.records.earlier_pools(run.step, run.steps), run.builder.code
        self._tested_input = "document"
        self._is_sound: Callable[[Any], bool] = _was_read_rightly
        more_arguments = reader_2_arguments(code.info) if code and earlier else [{}]
        if calls := run.builder.spec.earlier_calls():
            spec, self._tested_input, self._is_sound = calls
            step = run.step.but(builder=run.builder.but(spec=spec))
            earlier = list(filter(run.records.pool_size, run.records.pools(step, run.steps)))
        self._earlier_scopes = [KeyScope(*each) for each in product(earlier, spellings, more_arguments)]
        self.pools += earlier

    def look_up(self, arguments: Arguments, among: Rows, records: ReusableCalls) -> tuple[Keys, Rows]:
        """For some rows: each one's key, and the place of its newest call among `records`, or -1."""
        keys = self._keys(arguments, among, self._scopes[0])
        places = records.find(keys)
        for scope in self._scopes[1:]:
            places = np.maximum(places, records.find(self._keys(arguments, among, scope)))
        for scope in self._earlier_scopes:
            found = records.find(self._keys(arguments, among, scope))
            if len(hits := np.flatnonzero((places < 0) & (found >= 0))):
                given = arguments.resolved[self._tested_input]
                values = given.values(among[hits], CallPlace(attrgetter("path")))
                sound = hits[list(map(self._is_sound, values))]
                places[sound] = found[sound]
        return keys, places

    def _keys(self, arguments: Arguments, among: Rows, scope: KeyScope) -> Keys:
        keys = arguments.keys(scope, among)
        return scope.repeats.numbered(keys) if self.counts_repeats else keys


def _former_keys(run: Run, key: Sequence[AnyColumn]) -> Iterator[Sequence[AnyColumn]]:
    """Each row's key as an earlier instance had it, matched as a correction is; null for a new row."""
    for instance_id in run.info.former_keys or ():
        earlier = instance_by_id(run.records.store, instance_id)
        if earlier is None or earlier.archived or not earlier.info.rows or not run.info.rows:
            continue
        with suppress(FormatError, FileNotFoundError):
            then = earlier.key()
            now = find_rows(key, then)
            places = np.full(run.info.rows, -1, np.int64)
            places[now[now >= 0]] = np.flatnonzero(now >= 0)
            yield [column.take(places) for column in then]


def _was_read_rightly(path: object) -> bool:
    return not (has_misread_encoding(path) or has_misread_markup(path))
