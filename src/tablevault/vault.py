"""The public facade."""

from __future__ import annotations

import getpass
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tablevault import progress as display
from tablevault.builders.context import current_call
from tablevault.errors import ArgumentError, ProcessError
from tablevault.provenance.actor import PLANNING, Actor
from tablevault.reads import processes
from tablevault.reads.api import Reads
from tablevault.store import names
from tablevault.store.ending import clear_leftovers, recover
from tablevault.store.lookup import version_tried
from tablevault.store.names import UNNAMED
from tablevault.store.opening import open_store, rebuild_catalog
from tablevault.store.verify import verify
from tablevault.values import convert
from tablevault.values.wording import counted
from tablevault.writes import drafts, external, tables, versions
from tablevault.writes.build import build, dry_run, refresh
from tablevault.writes.build.build import Columns
from tablevault.writes.build.folder import run as run_folder
from tablevault.writes.build.index_builder import RowOptions
from tablevault.writes.build.recipes import Recipe
from tablevault.writes.corrections import correcting
from tablevault.writes.ingest import ingest
from tablevault.writes.running import execution, steering, trials
from tablevault.writes.running.jobs import Request, check_cap, make_options

if TYPE_CHECKING:
    import pandas as pd

    from tablevault.engine.plan import Plan
    from tablevault.reads.processes import Process
    from tablevault.store.erase import Freed
    from tablevault.store.records import OperationInfo
    from tablevault.writes.forget.report import Forgotten
    from tablevault.writes.running.score import Score

AnyPath = str | os.PathLike[str]


class TableVault(Reads):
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
        author = names.check_text("author", _default_author() if author is None else author)
        if not author.strip():
            raise ArgumentError("author must not be empty")
        store = open_store(path, author, names.check_text("description", description), create)
        is_shown = (
            display.is_watched() and not store.catalog.operation(author) if progress is None else progress
        )
        super().__init__(
            Actor(store, author, display.showing, self._announce) if is_shown else Actor(store, author)
        )
        recover(store)
        clear_leftovers(store)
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
        return f"<TableVault {str(self.path)!r} as {self.author}: {text}>"

    def _announce(self, info: OperationInfo) -> None:
        display.say(processes.process_of(self._store, info).summary())

    # The short way

    def ingest(
        self,
        table_name: str,
        source: Any,
        *,
        primary_key: str | Sequence[str] | None = None,
        version: str = UNNAMED,
        description: str = "",
        glob: str | Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        ocr: bool | None = None,
        mode: str = "replace",
        process_id: str | None = None,
        **options: Any,
    ) -> str:
        """Bring a folder, a table file, or a pandas, Polars or Arrow table into a table, made if need be.

        A folder gives `file_name`, `artifact_name` and `text`, for the files that match `glob`; a
        document that cannot be read fails its own row, with a warning. `options` say how to read a
        table file: `format`, `encoding`, `delimiter`, `decimal`, `date_order`, `ragged`, `header_row`,
        `text_columns`, `null_values`, `sheet` and `records_key`. Adds no instance if nothing changed.

        `source` may also be a pattern such as `"drop/*.csv"`, a list of files, a bucket's URL, or `"-"` for
        standard input. With `mode="append"` the rows join the table's, and a key that is there with other
        values is an error; with `"upsert"` those values replace the earlier ones. Either waits for
        another ingest of the table to end.

        `ocr` reads a folder's scans and pictures too. For a folder, `encoding` is that of the plain text
        and HTML files which are not UTF-8. By default a table keeps both.
        """
        version = versions.version_written(self._store, table_name, version)
        write = external.Write(source, table_name, version, description, primary_key, dtypes)
        return ingest.ingest(self._actor, write, glob, options, process_id, ocr=ocr, mode=mode)

    def build(
        self,
        table_name: str,
        *,
        rows: str | Recipe,
        columns: Columns | None = None,
        version: str = UNNAMED,
        where: str | None = None,
        primary_key: str | Sequence[str] | None = None,
        explode: str | Sequence[str] | None = None,
        spread: bool = False,
        samples: int | None = None,
        timeout: float | None = None,
        memory_limit: str | None = None,
        description: str = "",
        execute: bool = True,
        force_execute: bool = False,
        background: bool = False,
        on_error: str = "fail",
        max_cost: float | None = None,
        executor: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Make a table from the rows of a table or an SQL query, with more columns.

        `where` is an SQL condition on the table `rows`. `explode` names columns of lists, and gives a row
        for each item; with `spread`, a column for each field of the items. `samples` gives that many rows
        for each. `primary_key` defaults to the source's key, a group's columns, or a join's keys.
        `timeout` and `memory_limit` replace a query's limits of 3,600 seconds and 2GB.

        A key of `columns` is a name, or a tuple of names for a builder that makes several. A value is a
        `call`, `llm` or `embed`, or a reference to the cell to copy. With no `columns`, the table has all
        of its source's. With `execute=False` the builders become the version's draft, to plan or preview.
        The other options are those of `execute_instance`. Adds no instance if nothing changed.
        """
        options = make_options(force_execute, on_error, max_cost, executor)
        version = versions.version_written(self._store, table_name, version)
        request = Request(
            table_name, version, options, description=names.check_text("description", description)
        )
        return build.build(
            self._actor,
            request,
            RowOptions(rows, where, primary_key, explode, spread, samples, timeout, memory_limit),
            columns,
            execute=execute,
            background=background,
            process_id=process_id,
        )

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
    ) -> list[str]:
        """Execute what is stale, upstream first: all tables, or one and its sources.

        It uses each table's committed builders with today's modules, and touches no draft. Each table
        commits by itself, and `max_cost` covers them all. `on_error` defaults to what each table last
        ran with. Returns the ids of the operations that added an instance; in the background, one id
        whose children they are. With no table named, one whose source is gone raises after the rest are done.
        """
        options = make_options(force_execute, on_error or "fail", max_cost, executor)
        series = refresh.ExecutionSeries(self._actor, options, on_error is None)
        return refresh.refresh(series, table_name, version, background=background)

    def run(
        self,
        folder: AnyPath,
        version: str = "base",
        *,
        force_execute: bool = False,
        background: bool = False,
        on_error: str | None = None,
        max_cost: float | None = None,
        executor: str | None = None,
    ) -> list[str]:
        """Like `refresh`, for a workflow folder: `*.py` modules, and a sub-folder of builders for each table.

        Tables that are new, or whose builders changed, are executed too. Relative paths given to
        built-in functions start at the folder.
        """
        options = make_options(force_execute, on_error or "fail", max_cost, executor)
        series = refresh.ExecutionSeries(self._actor, options, on_error is None)
        return run_folder(series, folder, version, background=background)

    # Tables, drafts and instances

    def create_table(
        self,
        table_name: str,
        *,
        description: str = "",
        single_active: bool = False,
        has_side_effects: bool = False,
        exist_ok: bool = False,
        process_id: str | None = None,
    ) -> str:
        """Create an empty table.

        With `single_active`, only its newest instance can be referenced. `has_side_effects` is for
        builders that change the world outside: an execution retires the earlier instances as it begins.
        """
        return tables.create_table(
            self._actor, table_name, description, single_active, has_side_effects, exist_ok, process_id
        )

    def create_instance(
        self,
        table_name: str,
        version: str = "base",
        *,
        external: bool = False,
        copy: bool = False,
        origin_id: str | None = None,
        origin_table: str | None = None,
        description: str = "",
        process_id: str | None = None,
    ) -> str:
        """Open a draft: for builders, or with `external` for `write_instance`. A replaced one is archived.

        `copy` starts from the latest instance's builders, and `origin_id` from that instance's, even a
        deleted one; `origin_table` names the table that they come from.
        """
        return drafts.create_instance(
            self._actor,
            table_name,
            version,
            external=external,
            copy=copy,
            origin_id=origin_id,
            origin_table=origin_table,
            description=description,
            process_id=process_id,
        )

    def create_builder_file(
        self,
        table_name: str,
        builder_name: str | None = None,
        version: str = "base",
        *,
        text: str | None = None,
        source: AnyPath | None = None,
        process_id: str | None = None,
    ) -> str:
        """Create or replace builders of a draft: from `text`, from a file or folder, or as a template.

        Broken YAML raises `BuilderError` now; the fields are checked when the draft is planned or executed.
        """
        return drafts.create_builder_file(
            self._actor, table_name, builder_name, version, text, source, process_id
        )

    def create_code_module(
        self,
        module_name: str | None = None,
        *,
        text: str | None = None,
        source: AnyPath | None = None,
        process_id: str | None = None,
    ) -> str:
        """Create or replace modules: from `text`, from a file or folder, or as a template."""
        return drafts.create_code_module(self._actor, module_name, text, source, process_id)

    def execute_instance(
        self,
        table_name: str,
        version: str = UNNAMED,
        *,
        force_execute: bool = False,
        background: bool = False,
        on_error: str = "fail",
        max_cost: float | None = None,
        executor: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Run the version's draft, or with none its latest builders, and commit an instance.

        Only calls that are not on record are made, unless `force_execute`. Each finished call is kept
        whatever happens next; only those in flight at a crash may repeat. When a row fails, `on_error`
        `fail` rolls back and `pause` keeps the operation, both raising `ExecutionError`; `continue`
        commits with the cell failed. At `max_cost` (USD) it pauses and raises `BudgetError`. If someone
        pauses or stops it, it raises `ProcessError`. `executor` is `"processes"` or `"ray"`.
        """
        version = versions.version_written(self._store, table_name, version)
        request = Request(table_name, version, make_options(force_execute, on_error, max_cost, executor))
        return execution.start(self._actor, request, process_id, background=background)

    def write_instance(
        self,
        df: Any,
        table_name: str,
        version: str = "base",
        *,
        description: str = "",
        primary_key: str | Sequence[str] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        dependencies: str | Sequence[str] | None = None,
        process_id: str | None = None,
    ) -> str:
        """Commit a pandas, Polars or Arrow table, consuming an `external=True` draft.

        The key defaults to the latest instance's. Over a computed instance, changed cells become
        corrections and the rest keep their provenance. A dataframe that was read from an instance
        which has since been superseded raises `ArgumentError`.
        """
        write = external.Write(df, table_name, version, description, primary_key, dtypes, dependencies)
        return external.write_instance(self._actor, write, process_id)

    def rename_table(self, table_name: str, new_table_name: str, *, process_id: str | None = None) -> str:
        """Rename a table. The old name stays an alias until a new table takes it."""
        return tables.rename_table(self._actor, table_name, new_table_name, process_id)

    def delete_table(self, table_name: str, *, process_id: str | None = None) -> str:
        """Delete a table's data, artifacts, corrections and recorded results. The rest is archived."""
        return tables.delete_table(self._actor, table_name, process_id)

    def delete_instance(self, table_name: str, instance_id: str, *, process_id: str | None = None) -> str:
        """Delete an instance's data and artifacts, and the recorded results that only it used."""
        return tables.delete_instance(self._actor, table_name, instance_id, process_id)

    def delete_builder_file(
        self, table_name: str, builder_name: str, version: str = "base", *, process_id: str | None = None
    ) -> str:
        """Move one of a draft's builders to the archive."""
        return drafts.delete_builder_file(self._actor, table_name, builder_name, version, process_id)

    def delete_code_module(self, module_name: str, *, process_id: str | None = None) -> str:
        """Move a module to the archive. Instances keep their own copies."""
        return drafts.delete_code_module(self._actor, module_name, process_id)

    # Corrections

    def correct(
        self,
        table_name: str,
        key: Any,
        column: str,
        value: Any,
        *,
        reason: str = "",
        version: str | None = None,
        strict: bool = False,
        seen: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Commit a new instance with one cell set. It makes no call, and leaves what read that cell stale.

        The correction survives new prompts, models and code, and lapses when a source cell that it
        judged changes. `key` is the primary key's value, or a tuple. A value outside the builder's
        `choices` or `schema` gives a warning, or with `strict` raises `ArgumentError`. `strict` also
        refuses a blank text, and one that looks like a misspelling of a label in use.

        `seen` is the id of the instance in which you saw the cell. If the cell has had another verdict
        since, or the table was built again, this raises `ConflictError`, which says who did what.
        """
        return correcting.correct(
            self._actor, table_name, key, column, value, reason, version, process_id, strict=strict, seen=seen
        )

    def withdraw_correction(
        self,
        table_name: str,
        key: Any,
        column: str,
        *,
        seen: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """End a correction, and commit an instance with the computed value back.

        If today's builder was never asked for that cell, the cell is failed until a `refresh`. `seen` is
        as for `correct`.
        """
        return correcting.withdraw_correction(self._actor, table_name, key, column, process_id, seen=seen)

    def confirm(
        self,
        table_name: str,
        keys: Any,
        column: str,
        *,
        reason: str = "",
        version: str | None = None,
        seen: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Record that cells are right as they are, in one operation. `keys` is one key, or a list of them.

        A confirmed cell keeps its value, and lapses, as a corrected one does. Nothing downstream becomes
        stale. Cells that are corrected or confirmed already stay as they are; a failed one is refused.
        `seen` is as for `correct`.
        """
        return correcting.confirm(
            self._actor, table_name, keys, column, reason, version, process_id, seen=seen
        )

    def score(
        self,
        table_name: str,
        version: str = UNNAMED,
        *,
        gold: str | Mapping[str, str] | None = None,
        sample: int | None = None,
        seed: int = 0,
        against: str | None = None,
        max_cost: float | None = None,
    ) -> Score:
        """Measure a draft's or version's own answers, by default the current version's.

        `gold` is a reference to each row's right value, or a dict of them by column. Without it, the truth
        is the corrections and confirmations. `sample` takes that many rows of the seeded sample, and
        `against` compares with another version on the same rows. It pays only for the rows that it scores,
        commits no instance, and its calls are reused like any others.
        """
        version, options = version_tried(self._store, table_name, version), make_options(max_cost=max_cost)
        return trials.score(
            self._actor,
            table_name,
            version,
            options,
            gold=gold,
            sample=sample,
            seed=seed,
            against=against,
        )

    def promote(self, table_name: str, version: str | None, *, process_id: str | None = None) -> str:
        """Make a version the current one: what reads, references and `refresh` take where none is named.

        It makes no call, and leaves the tables that read this one stale. `None` goes back to whichever
        instance was committed last. Raises `NotFoundError` for a version that has no instance.
        """
        return versions.promote(self._actor, table_name, version, process_id)

    # Operations

    def generate_process_id(self) -> str:
        """A new id to give a write, so that it can be watched or resumed."""
        return names.new_id("op")

    def get_process(self, process_id: str) -> Process:
        """An operation's state, counts and cost, as they are now."""
        return processes.process_of(self._store, processes.find_operation(self._store, process_id))

    def get_active_processes(self) -> dict[str, Process]:
        """The running, paused and interrupted operations, by id."""
        return processes.active_processes(self._store)

    def wait_process(self, process_id: str, timeout: float | None = None) -> Process:
        """Wait until an operation is no longer running. Raises `ProcessError` after `timeout` seconds."""
        return processes.wait_process(self._store, process_id, timeout)

    def pause_process(self, process_id: str) -> str:
        """Pause an execution and its children. It keeps its locks, inputs, builders and code.

        No new call starts. This waits up to 30 seconds for those in flight; `wait_process` waits longer.
        """
        return steering.pause(self._actor, process_id)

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
        return steering.stop(self._actor, process_id, keep=materialize)

    # Before running

    def plan(
        self,
        table_name: str | None = None,
        version: str = UNNAMED,
        *,
        folder: AnyPath | None = None,
        upstream: bool = False,
    ) -> Plan:
        """The calls that `execute_instance` would make and reuse, why, and their estimated cost.

        With no table, those of `refresh()`, or with `folder` of `run(folder)`. With `upstream`, those of
        `refresh(table_name)`. It runs index builders, and makes no column call.
        """
        return dry_run.plan(self._actor, table_name, version, folder, upstream=upstream)

    def preview(
        self,
        table_name: str,
        version: str = UNNAMED,
        *,
        rows: int = 5,
        sample: int | None = None,
        seed: int = 0,
        on_error: str = "fail",
        max_cost: float | None = None,
    ) -> pd.DataFrame:
        """Compute the first `rows`, or else `sample` rows of the seeded sample, in its order.

        It commits no instance, and an execution reuses its calls.
        """
        version = version_tried(self._store, table_name, version)
        options = make_options(on_error=on_error, max_cost=max_cost)
        return convert.to_pandas(
            trials.preview(self._actor, table_name, version, rows, sample, seed, options)
        )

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
        from tablevault.reads.export import export

        if self._actor.call:  # a function that exports has read the table
            self.iter_batches(table_name, instance_id, version=version)
        request = export.ExportRequest(
            table=table_name,
            instance_id=instance_id,
            version=version,
            format=format,
            raw=raw,
            columns=columns,
            where=where,
            provenance=provenance,
        )
        return export.export(self._store, request, path, lambda query: self.sql(query, timeout=None))

    # Upkeep

    def verify(self) -> list[str]:
        """Rehash every stored file, and check the log and the catalog. Gives the problems, if any."""
        return verify(self._store)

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

    def gc(self, dry_run: bool = False, *, unused_calls: bool = False) -> Freed:
        """Free the files that nothing uses.

        Recorded results that no instance uses could still be reused, so they go only with `unused_calls`.
        """
        return tables.gc(self._actor, dry_run=dry_run, unused_calls=unused_calls)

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
        from tablevault.writes.forget.forget import forget

        return forget(self._actor, table_name, keys, where, reason, self.sql, dry_run=dry_run)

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
        raise ProcessError(
            "current_vault() cannot be used on a Ray worker, which has no access to the vault's disk"
        )
    if call.opened is None:
        call.opened = TableVault(call.vault, call.operation or PLANNING, create=False, progress=False)
    return call.opened  # type: ignore[no-any-return]


def _default_author() -> str:
    try:
        return os.environ.get("TABLEVAULT_AUTHOR") or getpass.getuser()
    except (KeyError, OSError):
        raise ArgumentError("there is no login name; pass author, or set TABLEVAULT_AUTHOR") from None
