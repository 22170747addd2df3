"""The tools, whose docstrings the agent reads. Each answer has a bounded size, and names the next page."""

import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import duckdb
import pandas as pd
from pydantic import Field, WithJsonSchema

from tablevault.errors import ArgumentError, DoubtfulValueError
from tablevault.mcp.agent import Agent
from tablevault.store.names import UNNAMED
from tablevault.values.plain import plain
from tablevault.values.text import as_json, printable
from tablevault.vault import TableVault

MAX_CHARACTERS = 20_000
MAX_CELL = 1_000

Offset = Annotated[int, Field(ge=0, lt=2**62, description="The next_offset of the page before.")]
Limit = Annotated[int, Field(ge=1, le=200, description="The most rows to give.")]


def _json(value: Any) -> str:
    return printable(json.dumps(as_json(value), ensure_ascii=False))


def _document(value: Any, offset: int = 0) -> str:
    """A value as JSON. A long one comes in pieces of `text`, which joined are that JSON."""
    text = _json(value)
    if not offset and len(text) <= MAX_CHARACTERS:
        return text
    end = offset + MAX_CHARACTERS // 2 - 100  # quoting it again can double it
    piece = {"text": text[offset:end], "length": len(text), "next_offset": end if end < len(text) else None}
    return _json(piece)


def _page(frame: pd.DataFrame, offset: int, limit: int, **facts: Any) -> str:
    """`frame` begins at `offset`. A row past `limit` only shows that there is a next page."""
    head = {**facts, "columns": list(frame.columns)}
    room = MAX_CHARACTERS - len(_json(head)) - 100
    page: list[list[Any]] = []
    shown = frame.iloc[:limit].astype(object)
    for row in shown.where(shown.notna(), None).itertuples(index=False, name=None):
        width = MAX_CELL
        while len(_json(cells := [_cut(cell, width) for cell in row])) > room and not page and width:
            width //= 2
        if (room := room - len(_json(cells)) - 2) < 0:
            break
        page.append(cells)
    if room < 0 and not page:
        raise ArgumentError(f"a row of {len(frame.columns):,} columns does not fit a page; ask for fewer")
    return _json(
        {**head, "rows": page, "next_offset": offset + len(page) if len(page) < len(frame) else None}
    )


def _cut(cell: Any, width: int) -> Any:
    value = as_json(plain(cell))
    text = value if isinstance(value, str) else _json(value) if isinstance(value, list | dict) else ""
    return value if len(text) <= width else {"begins": text[:width], "length": len(text)}


Key = Annotated[
    Any,
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "number"}, {"type": "array", "items": {}}]}),
    Field(description="The row's primary key: one value, or a list for a key of several columns."),
]
Wait = Annotated[float, Field(ge=0, le=50, description="Seconds to wait for the operation to end.")]


def _without_end(sql: str) -> str:
    """A statement without its closing semicolons, which a comment may follow."""
    data = sql.encode(errors="replace")  # tokens are placed by byte
    for start, kind in reversed(duckdb.tokenize(data.decode())):
        if data[start : start + 1] != b";" and kind != duckdb.token_type.comment:
            break
        data = data[:start]
    return data.decode()


class _Tools:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    @property
    def _tv(self) -> TableVault:
        return self._agent.vault


class ReadingTools(_Tools):
    """The tools that every agent has."""

    def list_tables(self, offset: Offset = 0, limit: Limit = 50) -> str:
        """The tables, with their row counts and drafts, and whether each is stale and why."""
        return _page(self._tv.status().iloc[offset:], offset, limit)

    def describe_table(self, table: str, instance_id: str | None = None, offset: Offset = 0) -> str:
        """A table's recent instances, and the columns, key, builders and code of its latest or another."""
        tv = self._tv
        instances = tv.get_table_instances(table)
        facts = {"table": tv.get_descriptions(table), "recent_instances": instances[-10:]}
        if chosen := instance_id or (instances[-1] if instances else None):
            info = tv.get_descriptions(table, chosen)
            shown = (
                "id",
                "version",
                "description",
                "author",
                "created",
                "status",
                "rows",
                "primary_key",
                "notes",
            )
            facts |= {
                "instance": {name: info[name] for name in shown},
                "columns": {each["name"]: each["type"] for each in info["schema"]},
                "builders": tv.get_builders(table, chosen),
                "code": tv.get_code_modules(table, chosen),
            }
        return _document(facts, offset)

    def read_rows(
        self,
        table: str,
        columns: list[str] | None = None,
        instance_id: str | None = None,
        offset: Offset = 0,
        limit: Limit = 20,
    ) -> str:
        """Rows of a table's latest instance. Pass the answer's instance_id when asking for further pages."""
        wanted = slice(offset, offset + limit + 1)
        frame = self._tv.get_dataframe(table, instance_id, columns=columns, rows=wanted)
        return _page(frame, offset, limit, instance_id=frame.attrs.get("instance_id"))

    def query(self, sql: str, offset: Offset = 0, limit: Limit = 50) -> str:
        """Run one SELECT in DuckDB's dialect. Order it, if you will ask for further pages.

        It sees each table's latest instance, and the metadata tables _tables, _instances, _operations,
        _lineage, _builders, _code, _calls and _corrections. Read a long cell in parts, with substr.
        """
        paged = f"SELECT * FROM (\n{_without_end(sql)}\n) LIMIT {limit + 1} OFFSET {offset}"
        return _page(self._tv.sql(paged), offset, limit)

    def explain(
        self,
        table: str,
        key: Key,
        column: str,
        instance_id: str | None = None,
        depth: Annotated[int, Field(ge=0, le=12, description="How many steps upstream to follow.")] = 3,
        offset: Offset = 0,
    ) -> str:
        """Who or what made one cell, with which code, prompt and source cells, when, and at what cost."""
        explanation = self._tv.explain(table, key, column, instance_id, depth=depth)
        return _document(explanation.to_dict(), offset)

    def diff(
        self,
        table: str,
        old: str | None = None,
        new: str | None = None,
        offset: Offset = 0,
        limit: Limit = 50,
        corrections: bool = True,
    ) -> str:
        """The rows and cells that differ between two instances (ids or versions), by default the last two."""
        frame = self._tv.diff(table, old, new, corrections=corrections)
        ids = {name: frame.attrs[name] for name in ("old", "new")}
        files = {f"changed_{name}": list(frame.attrs[name]) for name in ("builders", "code")}
        return _page(frame.iloc[offset:], offset, limit, **ids, **files, total=len(frame))

    def lineage(
        self,
        table: str | None = None,
        column: str | None = None,
        direction: Literal["upstream", "downstream", "both"] = "both",
        offset: Offset = 0,
    ) -> str:
        """What a table or column was made from, and what is made from it. With no table, the whole vault."""
        return _document(self._tv.lineage(table, column, direction=direction).to_dict(), offset)

    def audit(self, offset: Offset = 0) -> str:
        """Spend and writes by author, and unusual log entries."""
        return _document(self._tv.audit().to_dict(), offset)

    def get_process(self, process_id: str, wait: Wait = 0, offset: Offset = 0) -> str:
        """An operation's status, counts, cost and error."""
        return _document(self._agent.process(process_id, wait), offset)

    def plan(self, table: str | None = None, version: str = UNNAMED, offset: Offset = 0) -> str:
        """The calls that executing would make and reuse, and their likely cost. Runs the index builder.

        With no table, those of a whole refresh.
        """
        with self._agent.spending():
            return _document(self._tv.plan(table, version).to_dict(), offset)


class WritingTools(_Tools):
    """The tools that need `allow_write`."""

    def _done(self, process_id: str) -> str:
        return _document(self._tv.get_process(process_id).to_dict())

    def _start(self, run: Callable[..., str], wait: float) -> str:
        return _document(self._agent.start(lambda cap: run(background=True, max_cost=cap), wait))

    def create_table(self, table: str, description: str) -> str:
        """Create an empty table."""
        return self._done(self._tv.create_table(table, description=description))

    def ingest_rows(
        self,
        table: str,
        rows: Annotated[list[dict[str, Any]], Field(min_length=1)],
        description: Annotated[str, Field(min_length=1, description="Where the rows come from.")],
        primary_key: list[str] | None = None,
        mode: Annotated[
            Literal["replace", "append", "upsert"],
            Field(description="replace drops other rows; append adds; upsert also changes rows."),
        ] = "replace",
    ) -> str:
        """Commit these rows as the next instance of a table, which is made if need be."""
        frame = pd.DataFrame(rows, dtype=object)
        return self._done(
            self._tv.ingest(table, frame, primary_key=primary_key, description=description, mode=mode)
        )

    def build(
        self,
        table: str,
        rows: Annotated[str, Field(description="A table's name, or an SQL SELECT over the tables.")],
        columns: Annotated[
            dict[str, dict[str, Any] | str] | None,
            Field(
                description="By name: a builder's fields, or a reference to copy. Default: all of the rows'."
            ),
        ] = None,
        where: Annotated[str | None, Field(description="An SQL condition on the table `rows`.")] = None,
        primary_key: list[str] | None = None,
        explode: Annotated[
            list[str] | None, Field(description="Columns of lists: a row for each item.")
        ] = None,
        spread: Annotated[bool, Field(description="With explode: a column for each field.")] = False,
        samples: Annotated[int | None, Field(description="This many rows for each source row.")] = None,
        version: str = UNNAMED,
        description: str = "",
        execute: Annotated[bool, Field(description="With false, only write the draft, to plan.")] = True,
        on_error: Literal["fail", "continue"] = "fail",
        wait: Wait = 30,
    ) -> str:
        """Make a table that follows its sources: filter, join, group or explode them, and add columns."""
        build = partial(
            self._tv.build,
            table,
            rows=rows,
            columns=columns,
            where=where,
            primary_key=primary_key,
            explode=explode,
            spread=spread,
            samples=samples,
            version=version,
            description=description,
        )
        if not execute:
            return self._done(build(execute=False))
        return self._start(partial(build, on_error=on_error), wait)

    def create_draft(
        self, table: str, version: str = "base", copy: bool = False, description: str = ""
    ) -> str:
        """Open a draft for builders, replacing an open one. `copy` starts from the latest instance's."""
        return self._done(self._tv.create_instance(table, version, copy=copy, description=description))

    def write_builder(self, table: str, name: str, text: str, version: str = "base") -> str:
        """Create or replace one of a draft's builders, as YAML. describe_table shows examples."""
        return self._done(self._tv.create_builder_file(table, name, version, text=text))

    def write_module(self, name: str, text: str) -> str:
        """Create or replace a Python module that builders can name as their code_module."""
        return self._done(self._tv.create_code_module(name, text=text))

    def preview(
        self,
        table: str,
        version: str = UNNAMED,
        rows: Limit = 5,
        sample: Limit | None = None,
        seed: int = 0,
    ) -> str:
        """Compute a draft's first rows, or a sample. It commits nothing, and executions reuse its calls."""
        with self._agent.spending() as cap:
            frame = self._tv.preview(table, version, rows=rows, sample=sample, seed=seed, max_cost=cap)
            return _page(frame, 0, sample or rows)

    def score(
        self,
        table: str,
        version: str = UNNAMED,
        offset: Offset = 0,
        gold: Annotated[
            str | dict[str, str] | None,
            Field(description="A reference to each row's right value, such as <<bank.label[self.key]>>."),
        ] = None,
        sample: Annotated[int | None, Field(description="Score only this many random rows.")] = None,
        seed: int = 0,
        against: Annotated[str | None, Field(description="Another version to compare with.")] = None,
    ) -> str:
        """Measure a draft or version against gold labels, or else against the corrections."""
        with self._agent.spending() as cap:
            score = self._tv.score(
                table, version, gold=gold, sample=sample, seed=seed, against=against, max_cost=cap
            )
            return _document(score.to_dict(), offset)

    def promote(self, table: str, version: str | None) -> str:
        """Make a version the one that readers and other tables get. With null, the last committed is."""
        return self._done(self._tv.promote(table, version))

    def execute(
        self,
        table: str,
        version: str = UNNAMED,
        on_error: Literal["fail", "continue"] = "fail",
        wait: Wait = 30,
    ) -> str:
        """Run a draft, or else the version's latest builders, and commit an instance.

        If the answer says running, follow it with get_process. To go on after a failure or a pause,
        execute again: finished calls are never paid for twice.
        """
        return self._start(partial(self._tv.execute_instance, table, version, on_error=on_error), wait)

    def refresh(self, table: str | None = None, wait: Wait = 30) -> str:
        """Execute what is stale, upstream first: all tables, or one and its sources."""
        return self._start(lambda **options: self._tv.refresh(table, **options)[0], wait)

    def pull(self) -> str:
        """Take in what the vault's default remote has, and merge it. No call is made."""
        return self._done(self._tv.pull())

    def stop_process(self, process_id: str) -> str:
        """End an unfinished operation and its children. Its finished calls are kept."""
        return self._done(self._tv.stop_process(process_id))

    def correct(
        self,
        table: str,
        key: Key,
        column: str,
        value: Any,
        reason: Annotated[str, Field(min_length=1)],
        anyway: Annotated[
            bool, Field(description="Set a value outside the column's choices or schema.")
        ] = False,
    ) -> str:
        """Set one cell. It survives new prompts and code, and lapses if its source cells change."""
        try:
            return self._done(self._tv.correct(table, key, column, value, reason=reason, strict=not anyway))
        except DoubtfulValueError as doubt:
            raise ArgumentError(
                f"{doubt} Nothing was changed. If you mean it, call again with anyway."
            ) from None

    def confirm(
        self, table: str, keys: list[Key], column: str, reason: Annotated[str, Field(min_length=1)]
    ) -> str:
        """Record that cells are right as they are. They then keep their values, as corrected cells do."""
        return self._done(self._tv.confirm(table, keys, column, reason=reason))

    def withdraw_correction(self, table: str, key: Key, column: str) -> str:
        """End a correction, and put the computed value back."""
        return self._done(self._tv.withdraw_correction(table, key, column))
