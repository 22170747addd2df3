"""Every read of a vault, by its public name.

A read that a running function makes is recorded with its call, by this name and the arguments that
were given. Before that call is reused, the read is made again from here. So the names, parameters and
defaults are a stored format: they match `TableVault`'s, and none may change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tablevault.engine.host import Host
from tablevault.provenance import staleness
from tablevault.reads import contents, recorded
from tablevault.store.records import RecordedRead
from tablevault.values import convert
from tablevault.writes.actor import Actor

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from tablevault.reads.audit import Audit
    from tablevault.reads.explain.explanation import Explanation
    from tablevault.reads.lineage import Lineage
    from tablevault.values.column import Frame


class Reads:
    """The heavier reads are imported on first use."""

    def __init__(self, actor: Actor) -> None:
        self._actor, self._store = actor, actor.store
        self.host = Host(self._metadata, self._reread)

    def _metadata(self, name: str) -> Frame:
        from tablevault.reads.metadata import metadata_frame

        return metadata_frame(self._store, name)

    def _reread(self, read: RecordedRead) -> RecordedRead | None:
        if read.method.startswith("_") or read.method not in vars(Reads):
            return None
        method, arguments = getattr(self, read.method), recorded.arguments_of(read)
        return recorded.observed(read.method, arguments, lambda: method(**arguments), read)[1]

    def status(self) -> pd.DataFrame:
        return self._store.reading(lambda: staleness.status(self._store))

    def get_dataframe(
        self,
        table_name: str,
        instance_id: str | None = None,
        *,
        version: str | None = None,
        columns: str | Sequence[str] | None = None,
        rows: contents.RowChoice = None,
        process_id: str | None = None,
    ) -> pd.DataFrame:
        frame, facts = contents.read_frame(
            self._actor, self._metadata, table_name, instance_id, version, columns, rows, process_id
        )
        result = convert.to_pandas(frame)
        result.attrs.update(facts)
        return result

    def get_arrow(
        self,
        table_name: str,
        instance_id: str | None = None,
        *,
        version: str | None = None,
        columns: str | Sequence[str] | None = None,
        rows: contents.RowChoice = None,
        process_id: str | None = None,
    ) -> pa.Table:
        frame, _ = contents.read_frame(
            self._actor, self._metadata, table_name, instance_id, version, columns, rows, process_id
        )
        return convert.to_arrow(frame)

    def iter_batches(
        self,
        table_name: str,
        instance_id: str | None = None,
        *,
        version: str | None = None,
        columns: str | Sequence[str] | None = None,
    ) -> pa.RecordBatchReader:
        from tablevault.reads.batches import read_batches

        return read_batches(self._store, table_name, instance_id, version, columns)

    def get_tables(self) -> list[str]:
        return contents.table_names(self._store)

    def get_table_instances(self, table_name: str, version: str | None = None) -> list[str]:
        return contents.instance_ids(self._store, table_name, version)

    def get_descriptions(
        self, table_name: str | None = None, instance_id: str | None = None
    ) -> dict[str, Any]:
        return contents.description(self._store, table_name, instance_id)

    def get_builders(
        self, table_name: str, instance_id: str | None = None, *, version: str | None = None
    ) -> dict[str, str]:
        return contents.builder_texts(self._store, table_name, instance_id, version)

    def get_code_modules(
        self, table_name: str | None = None, instance_id: str | None = None, *, version: str | None = None
    ) -> dict[str, str]:
        return contents.module_texts(self._store, table_name, instance_id, version)

    def get_artifact_folder(
        self, table_name: str, instance_id: str | None = None, *, version: str | None = None
    ) -> Path:
        return contents.artifact_folder(self._store, table_name, instance_id, version)

    def get_file_tree(
        self, table_name: str | None = None, instance_id: str | None = None, *, version: str | None = None
    ) -> str:
        return contents.file_tree(self._store, table_name, instance_id, version)

    def resolve(self, reference: str) -> Any:
        return contents.resolve(self._actor, self._metadata, reference)

    def get_marks(self, table_name: str, instance_id: str | None = None) -> pd.DataFrame:
        from tablevault.reads.history import marks

        return self._store.reading(lambda: marks(self._store, table_name, instance_id))

    def get_verdicts(
        self,
        table_name: str,
        column: str,
        instance_id: str | None = None,
        *,
        sample: int | None = None,
        seed: int = 0,
        against: str | None = None,
    ) -> pd.DataFrame:
        from tablevault.reads.verdicts import verdicts

        store = self._store
        return store.reading(lambda: verdicts(store, table_name, column, instance_id, sample, seed, against))

    def get_costs(self, table_name: str, instance_id: str | None = None) -> pd.DataFrame:
        from tablevault.reads.costs import costs

        return self._store.reading(lambda: costs(self._store, table_name, instance_id))

    def get_log(self) -> pd.DataFrame:
        from tablevault.reads.history import log_lines

        return log_lines(self._store)

    def explain(
        self,
        table_name: str,
        key: Any,
        column: str,
        instance_id: str | None = None,
        *,
        depth: int = 12,
        width: int = 20,
    ) -> Explanation:
        from tablevault.reads.explain.explain import explain

        store = self._store
        return store.reading(lambda: explain(store, table_name, key, column, instance_id, depth, width))

    def diff(
        self, table_name: str, old: str | None = None, new: str | None = None, *, corrections: bool = True
    ) -> pd.DataFrame:
        from tablevault.reads.diff import diff

        return self._store.reading(lambda: diff(self._store, table_name, old, new, corrections=corrections))

    def lineage(
        self,
        table_name: str | None = None,
        column: str | None = None,
        *,
        direction: str = "both",
        instance_id: str | None = None,
    ) -> Lineage:
        from tablevault.reads.lineage import lineage

        return lineage(self._store, table_name, column, direction, instance_id)

    def audit(self) -> Audit:
        from tablevault.reads.audit import audit

        return self._store.reading(lambda: audit(self._store))

    def sql(
        self,
        query: str,
        *,
        parameters: Sequence[Any] | Mapping[str, Any] | None = None,
        timeout: float | None = 30,
        memory_limit: str = "2GB",
    ) -> pd.DataFrame:
        from tablevault.reads.sql import run_sql

        result = run_sql(self._store, query, parameters, timeout, memory_limit)
        result.attrs["query"] = query
        return result
