"""Every read of a vault, declared once: `TableVault` inherits them.

A read that a running function makes is recorded with its call, by this name and the arguments that
were given. Before that call is reused, the read is made again from here. So the names, parameters and
defaults are a stored format: none may change.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import pandas as pd

from tablevault.builders import outside
from tablevault.builders.folders import read_builders, read_modules
from tablevault.builders.references.resolve import Resolver
from tablevault.builders.references.syntax import parse_value
from tablevault.errors import ArgumentError
from tablevault.provenance.actor import Actor
from tablevault.provenance.keys import check_sample
from tablevault.provenance.sources import Inputs, edge_of
from tablevault.reads import contents, diff, ledger, listing, processes, recorded, verdicts
from tablevault.reads.audit import Audit, audit
from tablevault.reads.contents import read_frame, read_frames
from tablevault.reads.lineage import Lineage, lineage
from tablevault.reads.metadata import metadata_frame
from tablevault.reads.recorded import edge_to, saw
from tablevault.reads.status import status_rows
from tablevault.store import descriptions, lookup, tables
from tablevault.store.artifacts import whole_folder
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.records import RecordedRead, TableInfo
from tablevault.values import convert
from tablevault.values.column import Frame, positions

if TYPE_CHECKING:
    import pyarrow as pa

    from tablevault.reads.explain.explanation import Explanation


P = ParamSpec("P")
T = TypeVar("T")

_READS: dict[str, Callable[..., Any]] = {}


def _read(method: Callable[Concatenate[Reads, P], T]) -> Callable[Concatenate[Reads, P], T]:
    """A read that is tried again if a commit moves its files, and is recorded if a call makes it."""

    def unrecorded(self: Reads, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._store.reading(lambda: method(self, *args, **kwargs))

    @wraps(method)
    def read(self: Reads, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if (call := self._actor.call) is None:
            return unrecorded(self, *args, **kwargs)
        _, *given = inspect.signature(method).bind(self, *args, **kwargs).arguments.items()
        attempt = partial(unrecorded, self, *args, **kwargs)
        result, record = recorded.observed(method.__name__, dict(given), attempt)
        call.report.reads.append(record)
        if isinstance(result, Exception):
            raise result
        return result

    _READS[method.__name__] = unrecorded
    return read


def reread(actor: Actor, project: str, read: RecordedRead) -> RecordedRead | None:
    """The same read, made now. None if this release has no such read."""
    if read.method in (outside.FILE, outside.VARIABLE):
        return outside.reread(read, project)
    if (method := _READS.get(read.method)) is None:
        return None
    arguments = recorded.arguments_of(read)
    return recorded.observed(read.method, arguments, lambda: method(Reads(actor), **arguments), read)[1]


class Reads:
    """`explain` and `sql` are heavy, so they are imported on first use."""

    def __init__(self, actor: Actor) -> None:
        self._actor, self._store = actor, actor.store

    def _instance(self, name: str, instance_id: str | None = None, version: str | None = None) -> Instance:
        return lookup.find_instance(self._store, lookup.find_table(self._store, name), instance_id, version)

    def _instance_or_draft(self, name: str, instance_id: str | None, version: str | None) -> Instance | Path:
        """The instance with that id, else the folder of the version's draft, else the latest instance."""
        if instance_id is not None:
            return lookup.find_kept(self._store, name, instance_id)
        layout, table = self._store.layout, lookup.find_table(self._store, name)
        if tables.read_draft(layout, table, meant := lookup.version_meant(self._store, name, version)):
            return layout.draft(table, meant)
        return lookup.find_instance(self._store, table, version=version)

    @_read
    def status(self) -> pd.DataFrame:
        """One row for each table: whether it is `stale`, the `reason`, its stale sources, and more."""
        # The row of a made-up table names the columns, so that a vault with no table has them too.
        made_up = TableInfo(id="-", name="-", author="", operation="", created="")
        (blank,) = status_rows(self._store, [made_up])
        frame = pd.DataFrame(status_rows(self._store), columns=list(blank))
        return frame.astype({"stale": bool, "rows": "Int64", "unpushed": "Int64"})

    @_read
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
        """An instance (by default the latest), with artifacts as paths and `attrs["instance_id"]` set.

        `rows` is a count, a slice or a list of positions. `process_id` gives an unfinished execution's
        author what it has made so far.
        """
        frame, facts = read_frame(self._actor, table_name, instance_id, version, columns, rows, process_id)
        return _dataframe(frame, facts)

    @_read
    def __getitem__(self, table_name: str) -> pd.DataFrame:
        """As `get_dataframe`, with the columns of the table that its rows come from beside its own."""
        frame, facts = read_frame(self._actor, table_name, None, None, None, None, None)
        if instance := instance_by_id(self._store, facts.get("instance_id") or ""):
            frame = contents.beside_source(self._store, instance, frame)
        return _dataframe(frame, facts)

    def __contains__(self, table_name: str) -> bool:
        return self._store.catalog.table_named(table_name) is not None

    @_read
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
        """As `get_dataframe`, in Arrow. A key that a record lacks is null, and mixed types are JSON text."""
        frame, facts = read_frame(self._actor, table_name, instance_id, version, columns, rows, process_id)
        return contents.as_arrow(self._store, frame, facts.get("instance_id"))

    @_read
    def iter_batches(
        self,
        table_name: str,
        instance_id: str | None = None,
        *,
        version: str | None = None,
        columns: str | Sequence[str] | None = None,
    ) -> pa.RecordBatchReader:
        """As `get_arrow`, in record batches of a few megabytes, which are read as they are asked for.

        All are of the instance that this call chose, whatever is committed or renamed meanwhile.
        If it is deleted, the next batch raises `NotFoundError`. An empty table gives one empty batch.
        """
        return contents.as_batches(*read_frames(self._store, table_name, instance_id, version, columns))

    def _iter_dataframes(
        self,
        table_name: str,
        instance_id: str | None = None,
        version: str | None = None,
        columns: str | Sequence[str] | None = None,
    ) -> Iterator[pd.DataFrame]:
        """For the command line: as `iter_batches`, with the exact values that `get_dataframe` gives."""
        read = partial(read_frames, self._store, table_name, instance_id, version, columns)
        return map(convert.to_pandas, contents.at_least_one(*self._store.reading(read)))

    @_read
    def get_tables(self) -> list[str]:
        """The names of the tables."""
        return [table.name for table in self._store.catalog.tables()]

    @_read
    def get_table_instances(self, table_name: str, version: str | None = None) -> list[str]:
        """The ids of a table's instances, oldest first."""
        return self._store.catalog.instance_ids(lookup.find_table(self._store, table_name).id, version)

    @_read
    def get_descriptions(
        self, table_name: str | None = None, instance_id: str | None = None
    ) -> dict[str, Any]:
        """The `description.yaml` of the vault, a table, or an instance (even a deleted one)."""
        if table_name is None:
            if instance_id is not None:
                raise ArgumentError("an instance_id needs its table_name")
            return dict(descriptions.load_raw(self._store.layout.description))
        if instance_id is None:
            return lookup.find_table(self._store, table_name).to_dict()
        return lookup.find_kept(self._store, table_name, instance_id).info.to_dict()

    @_read
    def get_builders(
        self, table_name: str, instance_id: str | None = None, *, version: str | None = None
    ) -> dict[str, str]:
        """Each builder's text, by name: of that instance, else of the draft, else of the latest instance."""

        def read() -> dict[str, str]:
            if isinstance(chosen := self._instance_or_draft(table_name, instance_id, version), Path):
                return read_builders(chosen / "builders", table_name)
            return chosen.builder_texts()

        return self._store.between_commits(read)

    @_read
    def get_code_modules(
        self, table_name: str | None = None, instance_id: str | None = None, *, version: str | None = None
    ) -> dict[str, str]:
        """Each module's text, by name: the vault's editable ones, or those that an instance ran."""

        def read() -> dict[str, str]:
            chosen = None if table_name is None else self._instance_or_draft(table_name, instance_id, version)
            if isinstance(chosen, Instance):
                return chosen.module_texts()
            return read_modules(self._store.layout.code)

        return self._store.between_commits(read)

    @_read
    def get_artifact_folder(
        self, table_name: str, instance_id: str | None = None, *, version: str | None = None
    ) -> Path:
        """The folder of an instance's artifacts, which must not be changed."""
        instance = self._instance(table_name, instance_id, version)
        saw(
            [edge_to(instance, None, instance_id or version)],
            lambda: [each.digest for each in instance.info.schema],
            lambda: [instance.stored(name).whole_digest for name in instance.info.columns],
        )
        return whole_folder(instance)

    @_read
    def get_file_tree(
        self, table_name: str | None = None, instance_id: str | None = None, *, version: str | None = None
    ) -> str:
        """The files of the vault, a table, a draft or an instance, as a printable tree."""
        layout = self._store.layout

        def folder() -> Path:
            if table_name is None:
                return layout.root
            table = lookup.find_table(self._store, table_name)
            if not instance_id and not version:
                return layout.table(table)
            chosen = self._instance_or_draft(table_name, instance_id, version)
            return chosen if isinstance(chosen, Path) else chosen.folder

        return self._store.between_commits(lambda: listing.file_tree(layout, folder()))

    @_read
    def resolve(self, reference: str) -> Any:
        """The value of a reference, as a function would receive it."""
        if not isinstance(reference, str):
            raise ArgumentError(f"a reference is text, such as <<docs.text>>, not {reference!r}")
        part = parse_value(reference)
        inputs = Inputs(self._store, partial(metadata_frame, self._store), lookup.take_snapshot(self._store))
        resolver = Resolver(inputs.find, {"author": self._actor.author})
        value = resolver.constant(part)
        edges = (edge_of(None, "", use) for use in list(resolver.uses))
        saw(edges, lambda: list(resolver.resolve(part, positions(1)).tokens(positions(1))))
        return value

    @_read
    def get_marks(self, table_name: str, instance_id: str | None = None) -> pd.DataFrame:
        """The failed, corrected, confirmed, lapsed, written and predicted cells.

        It has `row`, `column`, `state` and `note`. `row` is a position. The note is a failure's cause, a
        correction's id, a write's `process_id`, or a prediction's confidence and the id of its audit.
        """
        instance = self._instance(table_name, instance_id)
        result = _report_on(instance, instance_id, listing.marks(instance))
        result.attrs["instance_id"] = instance.info.id
        return result

    @_read
    def get_verdicts(
        self,
        table_name: str,
        column: str,
        instance_id: str | None = None,
        *,
        sample: int | None = None,
        seed: int = 0,
        against: str | None = None,
        set_aside: Sequence[int] = (),
    ) -> pd.DataFrame:
        """The latest instance's verdicts on a column, beside the answers of `instance_id`'s builder.

        Gives `row`, `state`, `verdict`, `answer` and `agrees`: for the checked rows, or for `sample` rows
        of the seeded sample in its order. `attrs` has `agreed`, `total`, `interval` and `shares`; with
        `against`, another instance, `paired`, `wins`, `losses` and `p_value`. Unlike `score`, it makes
        no call, so `agrees` is null where the builder was never asked, or was given other source cells. The
        estimate goes on past the rows in `set_aside`, and its interval allows for each being right or wrong.
        """
        check_sample(sample, seed)
        latest = self._instance(table_name)
        instance = latest if instance_id is None else self._instance(table_name, instance_id)
        other = None if against is None else self._instance(table_name, against)
        found = verdicts.ColumnVerdicts(self._store, latest, column)
        return found.beside(instance, other, sample, seed, set_aside)

    @_read
    def get_costs(self, table_name: str, instance_id: str | None = None) -> pd.DataFrame:
        """For each builder: its `columns`, and the `calls`, tokens and `cost` behind their cells.

        A reused call counts like a new one. `cost` is null if a call had no known price.
        """
        instance = self._instance(table_name, instance_id)
        return _report_on(instance, instance_id, ledger.costs(instance))

    @_read
    def get_checks(self, table_name: str, instance_id: str | None = None) -> pd.DataFrame:
        """Run a table's checks on an instance: by default one that was just rejected, else the current one.

        Gives `check`, `passes`, the number of `offending` rows, the first of those `rows`, and a `cause`.
        """
        from tablevault.reads.checks import checks_report

        table = lookup.find_table(self._store, table_name)
        rejected = None if instance_id else lookup.last_rejected(self._store, table)
        return checks_report(self._store, rejected or self._instance(table_name, instance_id))

    @_read
    def get_log(self) -> pd.DataFrame:
        """Every line of the operation log, oldest first. A changed one has the event `altered`."""
        return convert.to_pandas(processes.log_frame(self._store))

    @_read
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
        """Who or what made one cell, with which code, prompt and source cells, when, and at what cost.

        `key` is the primary key's value, a tuple, or with no key a position. Sources are followed
        `depth` steps upstream, `width` cells of each reference; `omitted` counts the rest.
        """
        from tablevault.reads.explain.explain import explain

        return explain(self._store, table_name, key, column, instance_id, depth, width)

    @_read
    def diff(
        self, table_name: str, old: str | None = None, new: str | None = None, *, corrections: bool = True
    ) -> pd.DataFrame:
        """What changed between two instances, each named by id or version; by default the last two.

        Gives the key columns, `column`, `old`, `new` and `change`. `attrs` has the ids as `old` and
        `new`, and in `builders` and `code` a unified diff of each file that changed. With
        `corrections=False` it compares what the builders gave, and not the corrections over that.
        """
        return diff.diff(self._store, table_name, old, new, corrections=corrections)

    @_read
    def lineage(
        self,
        table_name: str | None = None,
        column: str | None = None,
        *,
        direction: str = "both",
        instance_id: str | None = None,
    ) -> Lineage:
        """What a table or column was made from (`upstream`), and what is made from it (`downstream`).

        With no table, the whole vault. The graph prints as a tree, and has `to_dict` and `to_mermaid`.
        """
        return lineage(self._store, table_name, column, direction, instance_id)

    @_read
    def audit(self) -> Audit:
        """Spend and writes by author, and the entries that are worth a look, each with its reason."""
        return audit(self._store)

    @_read
    def sql(
        self,
        query: str,
        *,
        parameters: Sequence[Any] | Mapping[str, Any] | None = None,
        timeout: float | None = 30,
        memory_limit: str = "2GB",
    ) -> pd.DataFrame:
        """Run one SELECT, in DuckDB's dialect, over the tables and the metadata tables.

        A table's name means its latest instance; `"labels(ID)"` and `"labels(version)"` name others.
        `_row` is a row's position. `parameters` fill `?` or `$name`. A query reaches no other file and
        no network. Raises `NotFoundError` for an unknown table or column, and `ArgumentError` for bad
        SQL or past `timeout` seconds or `memory_limit`.
        """
        from tablevault.reads.sql import run_sql

        return run_sql(self._store, query, parameters, timeout, memory_limit)


def _report_on(instance: Instance, selector: str | None, report: Frame) -> pd.DataFrame:
    """Record a report as a read of the whole instance."""
    saw([edge_to(instance, None, selector)], lambda: recorded.frame_content(report))
    return convert.to_pandas(report)


def _dataframe(frame: Frame, facts: Mapping[str, Any]) -> pd.DataFrame:
    result = convert.to_pandas(frame)
    result.attrs.update(facts)
    return result
