"""The SQLite catalog: the one place where a write becomes true."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tablevault.errors import FormatError, LockError, StorageError, TableVaultError
from tablevault.store import system
from tablevault.store.names import normal
from tablevault.store.records import UNFINISHED, InstanceInfo, Lock, OperationInfo, SegmentInfo, TableInfo

T = TypeVar("T")

EVERYTHING = "*"
_LAST = 2**62


class DamagedCatalogError(FormatError):
    """SQLite cannot read the catalog."""


class Catalog:
    """Queries and updates. Updates belong inside `Store.transaction`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._local = threading.local()

    @staticmethod
    def create(path: Path) -> "Catalog":
        try:
            with closing(sqlite3.connect(path)) as connection:
                connection.executescript(Path(__file__).with_suffix(".sql").read_text("utf-8"))
        except sqlite3.DatabaseError as error:
            raise _explained(error) from None
        return Catalog(path)

    def _connection(self) -> sqlite3.Connection:
        opened: _Connection | None = getattr(self._local, "opened", None)
        try:  # a forked process needs its own connection, and a rebuilt catalog is a new file
            identity = (os.getpid(), os.stat(self._path).st_ino)
        except FileNotFoundError:
            message = f"{self._path} is missing; open the vault again to rebuild it"
            raise DamagedCatalogError(message) from None
        if opened is not None and opened.identity == identity:
            return opened.connection
        uri = f"{system.sqlite_uri(self._path)}?mode=rw"
        connection = sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None, check_same_thread=False)
        opened = _Connection(identity, connection)
        for setting in ("synchronous=FULL", "fullfsync=ON", "secure_delete=ON"):  # fullfsync is for macOS
            connection.execute(f"PRAGMA {setting}")
        self._local.opened = opened
        return connection

    def close(self) -> None:
        self._local.opened = None

    def _run(self, sql: str, *parameters: Any) -> list[Any]:
        try:
            return self._connection().execute(sql, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            raise _explained(error) from None

    def _column(self, sql: str, *parameters: Any) -> list[Any]:
        return [row[0] for row in self._run(sql, *parameters)]

    def _records(self, kind: type[T], source: str, *parameters: Any) -> list[T]:
        """`source` is the rest of the query, after FROM."""
        try:
            records = self._column(f"SELECT record FROM {source}", *parameters)
            return [msgspec.json.decode(each, type=kind) for each in records]
        except (msgspec.DecodeError, UnicodeError, TypeError) as error:
            raise _damaged(error) from None

    def _record(self, kind: type[T], source: str, *parameters: Any) -> T | None:
        return next(iter(self._records(kind, source, *parameters)), None)

    @contextmanager
    def atomic(self, *, write: bool) -> Iterator[None]:
        """One transaction: all of its reads see one moment, and its writes happen together."""
        try:
            self._run("BEGIN IMMEDIATE" if write else "BEGIN")
            yield
            self._run("COMMIT")
        finally:
            if (opened := getattr(self._local, "opened", None)) and opened.connection.in_transaction:
                self._run("ROLLBACK")

    def probe(self) -> None:
        """Raise `DamagedCatalogError` if what opening a vault reads, or a table's start, is unreadable."""
        for table in ("facts", "tables", "names", "instances", "operations", "locks", "segments", "erasures"):
            self._run(f"SELECT * FROM {table} LIMIT 1")
        self.operation("")
        self.unfinished()

    def damage(self) -> list[str]:
        return [problem for problem in self._column("PRAGMA integrity_check") if problem != "ok"]

    def compact(self) -> None:
        """Write the file anew, so that no page keeps a copy of an earlier record."""
        self._run("VACUUM")

    def fact(self, name: str, default: T) -> T:
        rows = self._run("SELECT value FROM facts WHERE name = ?", name)
        return rows[0][0] if rows else default

    def set_fact(self, name: str, value: int | str | bytes) -> None:
        self._run("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, value)

    def table_named(self, name: str) -> TableInfo | None:
        return self._record(TableInfo, "names JOIN tables ON table_id = id WHERE name = ?", normal(name))

    def table(self, table_id: str) -> TableInfo | None:
        return self._record(TableInfo, "tables WHERE id = ?", table_id)

    def tables(self, *, deleted_too: bool = False) -> list[TableInfo]:
        tables = self._records(TableInfo, "tables WHERE deleted <= ?", deleted_too)
        return sorted(tables, key=lambda table: normal(table.name))

    def put_table(self, table: TableInfo) -> None:
        self._run("DELETE FROM names WHERE table_id = ?", table.id)
        self._run("REPLACE INTO tables VALUES (?, ?, ?)", table.id, table.deleted, msgspec.json.encode(table))
        if not table.deleted:
            for name in (table.name, *table.aliases):
                self._run("REPLACE INTO names VALUES (?, ?)", normal(name), table.id)

    def instance(self, instance_id: str, *, archived: bool = False) -> InstanceInfo | None:
        return self._record(InstanceInfo, "instances WHERE id = ? AND archived = ?", instance_id, archived)

    def latest(
        self, table_id: str, version: str | None = None, *, after: int = 0, until: int = _LAST
    ) -> InstanceInfo | None:
        """The last instance whose sequence is over `after` and at most `until`.

        With no `version`, one that is `aside` counts only if there is no other, and it was not rejected.
        """
        among = "instances WHERE table_id = ? AND archived = 0 AND sequence > ? AND sequence <= ?"

        def last(test: str, *values: str) -> InstanceInfo | None:
            source = f"{among} AND {test} ORDER BY sequence DESC LIMIT 1"
            return self._record(InstanceInfo, source, table_id, after, until, *values)

        if version is not None:
            return last("version = ?", version)
        if (found := last("1")) and found.aside:
            unrejected = None if found.is_rejected else found
            return last("json_extract(CAST(record AS TEXT), '$.aside') IS NULL") or unrejected
        return found

    def instance_ids(self, table_id: str, version: str | None = None, *, archived: bool = False) -> list[str]:
        sql = "SELECT id, version FROM instances WHERE table_id = ? AND archived = ? ORDER BY sequence"
        return [row[0] for row in self._run(sql, table_id, archived) if version in (None, row[1])]

    def versions(self, table_id: str) -> list[str]:
        sql = "SELECT DISTINCT version FROM instances WHERE table_id = ? AND archived = 0 ORDER BY version"
        return self._column(sql, table_id)

    def choices_used(self, table_id: str) -> list[tuple[str, list[Any]]]:
        """The pool and the choices of each builder that a table has had with any, the latest first."""
        sql = (
            "SELECT json_extract(value, '$.pool'), json_extract(value, '$.settings.choices') AS choices "
            "FROM instances, json_each(CAST(record AS TEXT), '$.builders') "
            "WHERE table_id = ? AND choices LIKE '[%' GROUP BY 1, 2 ORDER BY max(sequence) DESC"
        )
        return [(pool, msgspec.json.decode(choices)) for pool, choices in self._run(sql, table_id)]

    def all_instance_ids(self) -> set[str]:
        """Of all tables, and in one row: SQLite then reads only the index of ids, and no record."""
        ((joined,),) = self._run("SELECT group_concat(id, ' ') FROM instances")
        return set((joined or "").split())

    def instances(self, table_id: str | None = None, *, archived: bool = False) -> list[InstanceInfo]:
        source = "instances WHERE archived = ? AND coalesce(table_id = ?, 1) ORDER BY sequence"
        return self._records(InstanceInfo, source, archived, table_id)

    def primary_keys(self, table_id: str) -> list[tuple[str, ...]]:
        """Each that a table has had."""
        key = "json_extract(CAST(record AS TEXT), '$.primary_key')"
        rows = self._run(f"SELECT DISTINCT {key} FROM instances WHERE table_id = ? ORDER BY 1", table_id)
        return [tuple(msgspec.json.decode(text or "[]")) for (text,) in rows]

    def last_sequence(self) -> int:
        return int(self._run("SELECT coalesce(max(sequence), 0) FROM instances")[0][0])

    def has_sequence(self, sequence: int) -> bool:
        return bool(self._run("SELECT 1 FROM instances WHERE sequence = ?", sequence))

    def add_instance(self, info: InstanceInfo, *, archived: bool = False) -> None:
        row = (info.sequence, info.id, info.table_id, info.version, archived, msgspec.json.encode(info))
        self._run("INSERT INTO instances VALUES (?, ?, ?, ?, ?, ?)", *row)

    def revise_instance(self, info: InstanceInfo) -> None:
        self._run("UPDATE instances SET record = ? WHERE id = ?", msgspec.json.encode(info), info.id)

    def renumber_instance(self, info: InstanceInfo) -> None:
        self._run("DELETE FROM instances WHERE id = ?", info.id)
        self.add_instance(info)

    def archive_instance(self, instance_id: str) -> None:
        self._run("UPDATE instances SET archived = 1 WHERE id = ?", instance_id)

    def operation(self, operation_id: str) -> OperationInfo | None:
        return self._record(OperationInfo, "operations WHERE id = ?", operation_id)

    def operations(self) -> list[OperationInfo]:
        return self._records(OperationInfo, "operations ORDER BY rowid")

    def began_after(self, operation_id: str, other_id: str) -> bool:
        place = "(SELECT rowid FROM operations WHERE id = ?)"
        return bool(self._run(f"SELECT {place} > {place}", operation_id, other_id)[0][0])

    def unfinished(self) -> list[OperationInfo]:
        return self._records(OperationInfo, "operations WHERE unfinished = 1 ORDER BY rowid")

    def descendants(self, operation_id: str) -> list[OperationInfo]:
        """Children and theirs, each before its own children."""
        children = self._records(OperationInfo, "operations WHERE parent = ?", operation_id)
        return [each for child in children for each in (child, *self.descendants(child.id))]

    def put_operation(self, operation: OperationInfo) -> None:
        unfinished = operation.status in UNFINISHED
        self._run(
            "INSERT INTO operations VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
            "SET unfinished = excluded.unfinished, parent = excluded.parent, record = excluded.record",
            *(operation.id, unfinished, operation.parent, msgspec.json.encode(operation)),
        )
        if not unfinished:
            self._run("DELETE FROM locks WHERE operation = ?", operation.id)

    def holders(self, lock: Lock) -> list[str]:
        """The operations that hold a lock which `lock` conflicts with."""
        return self._column(
            "SELECT DISTINCT operation FROM locks WHERE scope = ? AND (exclusive OR ?) "
            "AND (resource IN (?, ?) OR ?)",
            *(lock.scope, lock.exclusive, lock.resource, EVERYTHING, lock.resource == EVERYTHING),
        )

    def locks(self, operation_id: str) -> list[Lock]:
        rows = self._run("SELECT scope, resource, exclusive FROM locks WHERE operation = ?", operation_id)
        return [Lock(scope, resource, bool(exclusive)) for scope, resource, exclusive in rows]

    def add_locks(self, operation_id: str, locks: Iterable[Lock]) -> None:
        for lock in locks:
            row = (operation_id, lock.scope, lock.resource, lock.exclusive)
            self._run("INSERT OR IGNORE INTO locks VALUES (?, ?, ?, ?)", *row)

    def drop_locks(self, operation_id: str, locks: Iterable[Lock]) -> None:
        for lock in locks:
            sql = "DELETE FROM locks WHERE operation = ? AND scope = ? AND resource = ?"
            self._run(sql, operation_id, lock.scope, lock.resource)

    def segment(self, segment_id: str) -> SegmentInfo | None:
        return self._record(SegmentInfo, "segments WHERE id = ?", segment_id)

    def segments(
        self, *, pool: str | None = None, table_id: str | None = None, operation: str | None = None
    ) -> list[SegmentInfo]:
        """Sealed call records, oldest first."""
        given = {"pool": pool, "table_id": table_id, "operation": operation}
        tests = {column: value for column, value in given.items() if value is not None}
        where = " AND ".join(f"{column} = ?" for column in tests) or "1"
        return self._records(SegmentInfo, f"segments WHERE {where} ORDER BY sequence", *tests.values())

    def pool_size(self, pool: str) -> int:
        return int(self._run("SELECT count(*) FROM segments WHERE pool = ?", pool)[0][0])

    def put_segment(self, info: SegmentInfo) -> None:
        if not info.sequence:
            info = info.but(sequence=self._run("SELECT coalesce(max(sequence), 0) + 1 FROM segments")[0][0])
        row = (info.sequence, info.id, info.pool, info.table_id, info.operation, msgspec.json.encode(info))
        self._run("INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?, ?, ?)", *row)

    def erasures(self) -> list[tuple[str, str]]:
        """What was deleted and may still have data on disk: an instance, or `EVERYTHING` of a table."""
        return self._run("SELECT table_id, instance_id FROM erasures")

    def add_erasure(self, table_id: str, instance_id: str) -> None:
        self._run("INSERT OR IGNORE INTO erasures VALUES (?, ?)", table_id, instance_id)

    def drop_erasure(self, table_id: str, instance_id: str) -> None:
        self._run("DELETE FROM erasures WHERE table_id = ? AND instance_id = ?", table_id, instance_id)


class _Connection:
    """A thread's connection, closed when the thread or the catalog goes away."""

    def __init__(self, identity: tuple[int, int], connection: sqlite3.Connection) -> None:
        self.identity, self.connection = identity, connection
        # Not `__del__`: in a cycle, the connection might be finalized first, and warn that it is open.
        weakref.finalize(self, connection.close).atexit = False


def _damaged(error: Exception) -> TableVaultError:
    way_out = "Rebuild it from the readable files with rebuild_catalog(), or `tablevault rebuild-catalog`."
    return DamagedCatalogError(f"the vault's catalog is damaged ({error}). {way_out}")


def _explained(error: sqlite3.DatabaseError) -> TableVaultError:
    name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
    if name.startswith(("BUSY", "LOCKED")):
        return LockError("another program has kept the vault's catalog busy for a minute; close it")
    if name.startswith(("FULL", "IOERR", "READONLY", "CANTOPEN", "PERM")):
        return StorageError(f"cannot write the vault's catalog: {error}. Is the disk full or read-only?")
    return _damaged(error)
