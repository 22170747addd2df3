"""The public class. It inherits the reads, and the writes that are declared beside their code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from tablevault import progress as display
from tablevault.builders.context import current_call
from tablevault.display.rendering import for_notebook, records
from tablevault.errors import ProcessError, counted
from tablevault.provenance.actor import PLANNING, Actor
from tablevault.reads import processes
from tablevault.reads.api import Reads
from tablevault.reads.status import in_brief
from tablevault.store import names
from tablevault.store.ending import recover, unfinished_operations
from tablevault.store.lookup import version_meant
from tablevault.store.opening import open_store, rebuild_catalog
from tablevault.store.verify import verify
from tablevault.values.wording import encodable
from tablevault.writes.build import planning, refresh
from tablevault.writes.build.build import Building
from tablevault.writes.build.folder import run as run_folder
from tablevault.writes.checking import given_checks
from tablevault.writes.corrections.correcting import CorrectionWrites
from tablevault.writes.drafts import DraftWrites
from tablevault.writes.external import Write, write_instance
from tablevault.writes.ingest import ingest
from tablevault.writes.protocol import AnyPath
from tablevault.writes.running import execution
from tablevault.writes.running.improve import Improving
from tablevault.writes.running.jobs import Request, check_cap, make_options
from tablevault.writes.running.trials import Trials
from tablevault.writes.tables import TableWrites

if TYPE_CHECKING:
    from tablevault.engine.plan import Plan
    from tablevault.reads.processes import Process
    from tablevault.store.records import OperationInfo
    from tablevault.writes.forget.report import Forgotten


class TableVault(Reads, Building, TableWrites, DraftWrites, CorrectionWrites, Trials, Improving):
    """A vault, opened as one author. Threads may share the object.

    Each write is all or nothing, is logged under the author, and returns its `process_id`. Giving a
    write the id of an unfinished execution resumes that; a finished one raises `ProcessError`. A
    write that needs what another operation holds raises `LockError`. Reads take no lock, and never
    run the vault's code.
    """

    def __init__(
        self,
        path: AnyPath,
        author: str | None = None,
        *,
        description: str = "",
        create: bool | None = None,
        restart: bool = False,
        progress: bool | None = None,
    ) -> None:
        """Open the vault at `path`, creating it if the folder is missing or empty, unless `create=False`.

        `author` defaults to `TABLEVAULT_AUTHOR`, then the login name. `restart` resumes every
        interrupted operation and waits for it. `progress` is shown by default in a terminal or notebook.
        """
        author = names.checked_author(author)
        store = open_store(path, author, names.check_text("description", description), create)
        if progress is None:
            progress = display.is_watched() and not store.catalog.operation(author)
        if progress and create is None and not store.catalog.tables(deleted_too=True):
            display.say(f"{store.layout.root} is a new vault")  # from the wrong folder, all is paid again
        actor = Actor(store, author, display.showing, self._announce) if progress else Actor(store, author)
        super().__init__(actor)
        display.show_results_of(self)
        if restart:
            execution.resume_interrupted(self._actor)

    @property
    def path(self) -> Path:
        """The vault's folder."""
        return self._store.layout.root

    @property
    def author(self) -> str:
        """Who this object's writes are logged under."""
        return self._actor.author

    def __repr__(self) -> str:
        known = [table.name for table in self._store.catalog.tables()]
        text = counted(len(known), "table")
        if known:
            text += f" ({', '.join(known[:10])}{', ...' if len(known) > 10 else ''})"
        return encodable(f"<TableVault {str(self.path)!r} as {self.author}: {text}>")

    def _repr_html_(self) -> str:
        tables = pd.DataFrame(in_brief(records(self.status())), dtype=object)
        return for_notebook("vault.html", tv=self, tables=tables)

    def _announce(self, info: OperationInfo) -> None:
        display.announce(processes.process_of(self._store, info))

    # The short way

    def ingest(
        self,
        table_name: str,
        source: Any,
        *,
        query: str | None = None,
        primary_key: str | Sequence[str] | None = None,
        version: str | None = None,
        description: str = "",
        glob: str | Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        ocr: bool | None = None,
        mode: str = "replace",
        checks: str | Sequence[str] | None = None,
        skip_checks: str | None = None,
        process_id: str | None = None,
        **options: Any,
    ) -> str:
        """Bring a folder, a table file, or a pandas, Polars or Arrow table into a table, made if need be.

        A folder gives `file_name`, `artifact_name` and `text`, for the files that match `glob`; a
        document that cannot be read fails its own row, with a warning. `options` say how to read a
        table file: `format`, `encoding`, `delimiter`, `decimal`, `date_order`, `ragged`, `header_row`,
        `totals_row`, `text_columns`, `null_values`, `sheet` and `records_key`. No change adds no instance.

        `source` may also be a pattern such as `"drop/*.csv"`, a list of files, a bucket's URL, or `"-"` for
        standard input. With `mode="append"` the rows join the table's, and a key that is there with other
        values is an error; with `"upsert"` those values replace the earlier ones. Either waits for
        another ingest of the table to end. A table remembers its `dtypes` and `options`, until `dtypes={}`.

        A zip file, or a pattern such as `"pdfs/*.pdf"`, gives documents as a folder does. A list of dicts
        gives rows. With `query`, `source` is `sqlite:///shop.db` or a `postgresql://` URL with no password.

        `ocr` reads a folder's scans and pictures too. For a folder, `encoding` is that of the plain text
        and HTML files which are not UTF-8. By default a table keeps both. `checks` are as for `build`.
        """
        version = version_meant(self._store, table_name, version)
        checking = given_checks(checks, skip_checks)
        write = Write(source, table_name, version, description, primary_key, dtypes, process_id, checking)
        return ingest.ingest(self._actor, write, mode, glob, ocr, query, options)

    def refresh(
        self,
        table_name: str | None = None,
        version: str | None = None,
        *,
        force_execute: bool = False,
        background: bool = False,
        on_error: str | None = None,
        max_cost: float | None = None,
        executor: str | None = None,
        skip_checks: str | None = None,
    ) -> list[str]:
        """Execute what is stale, upstream first: all tables, or one and its sources.

        It uses each table's committed builders with today's modules. With only a `version`, it covers every
        table that has that version, and executes its drafts too; otherwise it touches no draft. Each table
        commits by itself, and `max_cost` covers them all. `on_error` defaults to what each table last
        ran with. Returns the ids of the operations that added an instance; in the background, one id
        whose children they are. With no table named, one whose source is gone raises after the rest are done.
        """
        options = make_options(force_execute, on_error or "fail", max_cost, executor, None, skip_checks)
        series = refresh.ExecutionSeries(self._actor, options, on_error is None, background)
        return refresh.refresh(series, table_name, version)

    def run(
        self,
        folder: AnyPath,
        version: str | None = None,
        *,
        force_execute: bool = False,
        background: bool = False,
        on_error: str | None = None,
        max_cost: float | None = None,
        executor: str | None = None,
        skip_checks: str | None = None,
    ) -> list[str]:
        """Like `refresh`, for a workflow folder: `*.py` modules, and a sub-folder of builders for each table.

        Tables that are new, or whose builders changed, are executed too. Relative paths given to
        built-in functions start at the folder.
        """
        options = make_options(force_execute, on_error or "fail", max_cost, executor, None, skip_checks)
        series = refresh.ExecutionSeries(self._actor, options, on_error is None, background)
        return run_folder(series, folder, version)

    # Instances

    def execute_instance(
        self,
        table_name: str,
        version: str | None = None,
        *,
        force_execute: bool = False,
        background: bool = False,
        on_error: str = "fail",
        max_cost: float | None = None,
        executor: str | None = None,
        skip_checks: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Run the version's draft, or with none its latest builders, and commit an instance.

        Only calls that are not on record are made, unless `force_execute`. Each finished call is kept
        whatever happens next; only those in flight at a crash may repeat. When a row fails, `on_error`
        `fail` rolls back and `pause` keeps the operation, both raising `ExecutionError`; `continue`
        commits with the cell failed. At `max_cost` (USD) it pauses and raises `BudgetError`. If someone
        pauses or stops it, it raises `ProcessError`. `executor` is `"processes"` or `"ray"`.
        """
        version = version_meant(self._store, table_name, version)
        options = make_options(force_execute, on_error, max_cost, executor, None, skip_checks)
        request = Request(table_name, version, options)
        return execution.start(self._actor, request, process_id, background=background)

    def write_instance(
        self,
        df: Any,
        table_name: str,
        version: str | None = None,
        *,
        description: str = "",
        primary_key: str | Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        dependencies: str | Sequence[str] | None = None,
        skip_checks: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Commit a pandas, Polars or Arrow table, consuming an `external=True` draft.

        The key defaults to the latest instance's. Over a computed instance, changed cells become
        corrections and the rest keep their provenance. A dataframe that was read from an instance
        which has since been superseded raises `ArgumentError`.
        """
        version = version_meant(self._store, table_name, version)
        checking = given_checks(None, skip_checks)
        write = Write(df, table_name, version, description, primary_key, dtypes, process_id, checking)
        return write_instance(self._actor, write, dependencies)

    # Operations

    def generate_process_id(self) -> str:
        """A new id to give a write, so that it can be watched or resumed."""
        return names.new_id("op")

    def get_process(self, process_id: str) -> Process:
        """An operation's state, counts and cost, as they are now."""
        return processes.process_of(self._store, processes.find_operation(self._store, process_id))

    def get_active_processes(self) -> dict[str, Process]:
        """The running, paused and interrupted operations, by id."""
        store = self._store
        recover(store)
        return {info.id: processes.process_of(store, info) for info in unfinished_operations(store)}

    def wait_process(self, process_id: str, timeout: float | None = None) -> Process:
        """Wait until an operation is no longer running. Raises `ProcessError` after `timeout` seconds."""
        return processes.wait_process(self._store, process_id, timeout)

    def pause_process(self, process_id: str) -> str:
        """Pause an execution and its children. It keeps its locks, inputs, builders and code.

        No new call starts. This waits up to 30 seconds for those in flight; `wait_process` waits longer.
        """
        return execution.pause(self._actor, process_id)

    def resume_process(
        self, process_id: str, *, max_cost: float | None = None, background: bool = False
    ) -> str:
        """Go on with a paused or interrupted execution. `max_cost` is a new cap on all its calls."""
        processes.find_operation(self._store, process_id)
        return execution.resume(self._actor, process_id, check_cap(max_cost), background=background)

    def stop_process(self, process_id: str, *, materialize: bool = False) -> str:
        """End an unfinished operation and its children, waiting as `pause_process` does. Its calls are kept.

        `materialize` commits what is done as a partial instance, whose other cells count as failed.
        """
        return execution.stop(self._actor, process_id, keep=materialize)

    # Before running

    def plan(
        self,
        table_name: str | None = None,
        version: str | None = None,
        *,
        folder: AnyPath | None = None,
        upstream: bool = False,
    ) -> Plan:
        """The calls that `execute_instance` would make and reuse, why, and their estimated cost.

        With no table, those of `refresh()`, or with `folder` of `run(folder)`. With `upstream`, those of
        `refresh(table_name)`. It runs index builders, and makes no column call.
        """
        return planning.plan(self._actor, table_name, version, folder, upstream=upstream)

    # Exporting

    def export(
        self,
        table_name: str,
        path: AnyPath,
        *,
        instance_id: str | None = None,
        version: str | None = None,
        format: str | None = None,
        raw: bool = False,
        columns: str | Sequence[str] | None = None,
        where: str | None = None,
        provenance: bool = True,
    ) -> list[Path] | list[str]:
        """Write an instance with a provenance file beside it, or its lineage alone. Returns the paths.

        `format` defaults to the path's suffix: `parquet`, `csv`, `jsonl` or `excel`; or for lineage,
        `prov` or `openlineage`. `huggingface` writes a folder with a dataset card. The path `"-"` is
        standard output. `columns`, and the SQL condition `where`, choose a part of the table.
        CSV is made safe for spreadsheets unless `raw`. After an error, an earlier export is as it was.
        An `s3://`, `gs://` or `az://` URL is uploaded to file by file, the data last, and gives URLs back.
        """
        from tablevault.reads.export.export import ExportRequest, export

        if self._actor.call:  # a function that exports has read the table
            self.iter_batches(table_name, instance_id, version=version)
        request = ExportRequest(table_name, instance_id, version, format, raw, columns, where, provenance)
        return export(self._store, request, path, lambda query: self.sql(query, timeout=None))

    # Upkeep

    def verify(self) -> list[str]:
        """Rehash every file, check the log and the catalog, and look for forgotten rows. Gives problems."""
        from tablevault.writes.forget.forget import covered_rows

        return verify(self._store) or covered_rows(self._store)

    def push(
        self,
        remote: AnyPath | None = None,
        *,
        tables: str | Sequence[str] | None = None,
        reclaim: bool = False,
        process_id: str | None = None,
    ) -> str:
        """Send a remote what it lacks, after pulling what it has. It lands there whole or not at all.

        `remote` is a folder, or an `s3://`, `gs://` or `az://` URL. `tables` sends only those and what they
        rest on. `reclaim` also frees the space there that nothing needs.
        """
        from tablevault.sharing.sending.push import push

        return push(self._actor, remote, tables, bool(reclaim), process_id)

    def pull(
        self,
        remote: AnyPath | None = None,
        *,
        tables: str | Sequence[str] | None = None,
        only: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Take in what a remote, or another vault's folder, has, and merge it. None of its code runs.

        `only="calls"` takes just the recorded calls. A pull that is killed is finished by the next.
        """
        from tablevault.sharing.pull import pull

        return pull(self._actor, remote, tables, only, process_id)

    def forget(
        self,
        table_name: str,
        keys: Sequence[Any] | None = None,
        *,
        where: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Forgotten:
        """Erase some rows, and all that was made from them, from every instance of every table, for good.

        Give a list of `keys`, or the SQL condition `where`; neither is logged. Cells that other rows also
        fed become failed, until `refresh`. Later writes leave the rows out. It is all or nothing, and
        raises `LockError` while an unfinished operation holds the rows. Gives what was or would be erased.
        """
        from tablevault.sharing.pull import pull_for_condition
        from tablevault.writes.forget.forget import forget

        is_by_condition = where is not None and keys is None
        notes = pull_for_condition(self._actor, table_name, dry_run=dry_run) if is_by_condition else []
        found = forget(self._actor, table_name, keys, where, reason, self.sql, dry_run=dry_run)
        return replace(found, notes=(*notes, *found.notes))

    def rebuild_catalog(self) -> str:
        """Make the catalog anew from the readable files. Opening a vault does so if it is unreadable."""
        return rebuild_catalog(self._store, self.author) or ""


def current_vault() -> TableVault:
    """Inside a builder's function: the live vault, with the running operation as its author.

    Operations that it starts are that one's children. What it reads becomes lineage, and must still
    be the same for the call to be reused. Raises `ProcessError` anywhere else.
    """
    call = current_call("current_vault")
    if call.vault is None:
        why = "which has no access to the vault's disk"
        raise ProcessError(f"current_vault() cannot be used on a Ray worker, {why}")
    if call.opened is None:
        call.opened = TableVault(call.vault, call.operation or PLANNING, create=False, progress=False)
        call.opened._store.reader = (parent := call.opened._actor.parent) and parent.version
    return call.opened  # type: ignore[no-any-return]
