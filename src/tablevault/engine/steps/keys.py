"""The key of each row's call, and the other keys under which the same call may be on record."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from tablevault.builders.earlier_releases import has_misread_encoding, reader_2_arguments
from tablevault.builders.references.resolved import Delivery
from tablevault.builders.references.source import Source
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments, key_bytes
from tablevault.engine.steps.reuse import ReusableCalls
from tablevault.errors import FormatError
from tablevault.store.calls import Keys, key_array
from tablevault.store.lookup import instance_by_id
from tablevault.values import hashing
from tablevault.values.column import AnyColumn, Rows, positions
from tablevault.values.keys import find_rows


class Repeats:
    """For a table with no primary key: the scope of a call is its place among those with its arguments."""

    def __init__(self) -> None:
        self._seen: Counter[bytes] = Counter()

    def numbered(self, keys: Keys) -> Keys:
        """Takes the keys of all rows at once, or of one row after another."""
        places = self._places(keys)
        keys = keys.copy()
        if len(later := np.flatnonzero(places)):
            keys[later] = hashing.digest_each(
                zip(key_bytes(keys[later]), places[later].tolist(), strict=True)
            )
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


@dataclass
class _Scope:
    pool: str
    row_key: Sequence[AnyColumn]
    more_arguments: Mapping[str, int] = field(default_factory=dict)
    repeats: Repeats = field(default_factory=Repeats)


class CallKeys:
    """Stored keys never change. So after a rename, or a key in a new type, the old keys are tried too."""

    def __init__(self, run: Run, step: Step, own: Source) -> None:
        self.pools = run.caller.records.pools(step, run.steps)
        is_shared = step.builder.cache == "shared"
        self.counts_repeats = not is_shared and not own.primary_key
        key = [] if is_shared else own.key_columns
        spellings = [key, *(_former_keys(run, key) if key and not run.table.has_side_effects else ())]
        self._scopes = [_Scope(pool, each) for pool in self.pools for each in spellings]
        earlier, code = run.caller.records.earlier_pools(step, run.steps), step.builder.code
        self._earlier_scopes = [
            _Scope(pool, each, more)
            for pool in earlier
            for each in spellings
            for more in (reader_2_arguments(code.info) if code else ())
        ]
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
                paths = arguments.resolved["document"].values(among[hits], Delivery(attrgetter("path")))
                sound = hits[[not has_misread_encoding(path) for path in paths]]
                places[sound] = found[sound]
        return keys, places

    def _keys(self, arguments: Arguments, among: Rows, scope: _Scope) -> Keys:
        keys = arguments.keys(scope.pool, scope.row_key, among, scope.more_arguments)
        return scope.repeats.numbered(keys) if self.counts_repeats else keys


def _former_keys(run: Run, key: Sequence[AnyColumn]) -> Iterator[Sequence[AnyColumn]]:
    """Each row's key as an earlier instance had it, matched as a correction is; null for a new row."""
    for instance_id in run.info.former_keys or ():
        earlier = instance_by_id(run.caller.records.store, instance_id)
        if earlier is None or earlier.archived or not earlier.info.rows or not run.info.rows:
            continue
        with suppress(FormatError, FileNotFoundError):
            then = earlier.key()
            now = find_rows(key, then)
            places = np.full(run.info.rows, -1, np.int64)
            places[now[now >= 0]] = np.flatnonzero(now >= 0)
            yield [column.take(places) for column in then]
