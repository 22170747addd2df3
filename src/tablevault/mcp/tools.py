"""The tools, whose docstrings the agent reads. Each answer has a bounded size, and names the next page."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import duckdb
import pandas as pd
from pydantic import Field, WithJsonSchema

from tablevault.errors import ArgumentError, DoubtfulValueError
from tablevault.mcp.agent import Agent
from tablevault.values.plain import plain
from tablevault.values.text import as_json, printable
from tablevault.vault import TableVault

MAX_CHARACTERS = 20_000
MAX_CELL = 1_000
_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_SHOWN = ("id", "version", "description", "author", "created", "status", "rows", "primary_key", "notes")
"""What describe_table tells of an instance."""

Offset = Annotated[int, Field(ge=0, lt=2**62, description="The next_offset of the page before.")]
Limit = Annotated[int, Field(ge=1, le=200, description="The most rows to give.")]
Key = Annotated[
    Any,
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "number"}, {"type": "array", "items": {}}]}),
    Field(description="The row's primary key: one value, or a list for a key of several columns."),
]
Wait = Annotated[float, Field(ge=0, le=50, description="Seconds to wait for the operation to end.")]
Reason = Annotated[str, Field(min_length=1)]
Gold = str | dict[str, str]
Mode = Literal["replace", "append", "upsert"]


def _parameter(kind: Any, default: Any = ..., description: str | None = None, **bounds: Any) -> Any:
    """A tool's parameter, which is required unless it has a default."""
    field = Field(description=description, **bounds) if description else Field(**bounds)
    default = inspect.Parameter.empty if default is ... else default
    return partial(inspect.Parameter, kind=_KEYWORD, default=default, annotation=Annotated[kind, field])


_OPTIONAL_NAMES = ("table.optional", "column.optional", "instance_id", "version", "old", "new")
_PARAMETERS = {
    "table": _parameter(str),
    "column": _parameter(str),
    **{name: _parameter(str | None, None) for name in _OPTIONAL_NAMES},
    "key": _parameter(Key),
    "offset": _parameter(Offset, 0),
    "limit": _parameter(Limit, 50),
    "limit.rows": _parameter(Limit, 20),
    "wait": _parameter(Wait, 30),
    "columns": _parameter(list[str] | None, None),
    "depth": _parameter(int, 3, "How many steps upstream to follow.", ge=0, le=12),
    "corrections": _parameter(bool, True),
    "direction": _parameter(Literal["upstream", "downstream", "both"], "both"),
    "rows.ingest": _parameter(list[dict[str, Any]], min_length=1),
    "description.ingest": _parameter(str, description="Where the rows come from.", min_length=1),
    "primary_key": _parameter(list[str] | None, None),
    "mode": _parameter(Mode, "replace", "replace drops other rows; append adds; upsert also changes rows."),
    "rows.build": _parameter(str, description="A table's name, or an SQL SELECT over the tables."),
    "columns.build": _parameter(
        dict[str, dict[str, Any] | str] | None,
        None,
        "By name: a builder's fields, or a reference to copy. Default: all of the rows'.",
    ),
    "where": _parameter(str | None, None, "An SQL condition on the table `rows`."),
    "explode": _parameter(list[str] | None, None, "Columns of lists: a row for each item."),
    "spread": _parameter(bool, False, "With explode: a column for each field."),
    "samples": _parameter(int | None, None, "This many rows for each source row."),
    "description": _parameter(str, ""),
    "checks": _parameter(list[str] | None, None, "SQL conditions that the table must meet to be published."),
    "execute": _parameter(bool, True, "With false, only write the draft, to plan."),
    "on_error": _parameter(Literal["fail", "continue"], "fail"),
    "rows.preview": _parameter(Limit, 5),
    "sample.preview": _parameter(Limit | None, None),
    "sample": _parameter(int | None, None, "Score only this many random rows."),
    "seed": _parameter(int, 0),
    "gold": _parameter(
        Gold | None, None, "A reference to each row's right value, such as <<bank.label[self.key]>>."
    ),
    "gold.improve": _parameter(str | None, None, "Each row's right value, such as {bank.label}."),
    "version.improve": _parameter(str, "improved"),
    "teacher": _parameter(str | None, None, "A model that rewrites the instructions too."),
    "against": _parameter(str | None, None, "Another version to compare with."),
    "value": _parameter(Any),
    "reason": _parameter(Reason),
    "anyway": _parameter(bool, False, "Set a value outside the column's choices or schema."),
}
"""By the name of the argument. A suffix tells variants apart: `rows.build` is offered as `rows`."""


def _offers(names: str) -> Callable[[Callable[..., str]], Callable[..., str]]:
    """Give a tool that passes `**given` on to the library these `_PARAMETERS` as its signature."""

    def sign(method: Callable[..., str]) -> Callable[..., str]:
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        offered = [_PARAMETERS[name](name.partition(".")[0]) for name in names.split()]
        method.__signature__ = inspect.Signature([own, *offered])  # type: ignore[attr-defined]
        return method

    return sign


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
    next_offset = offset + len(page) if len(page) < len(frame) else None
    return _json({**head, "rows": page, "next_offset": next_offset})


def _cut(cell: Any, width: int) -> Any:
    value = as_json(plain(cell))
    text = value if isinstance(value, str) else _json(value) if isinstance(value, list | dict) else ""
    return value if len(text) <= width else {"begins": text[:width], "length": len(text)}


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
        """A table's recent instances, and its columns, key, builders, code and checks, now or in one."""
        tv = self._tv
        instances = tv.get_table_instances(table)
        facts = {"table": tv.get_descriptions(table), "recent_instances": instances[-10:]}
        if instance_id or instances:
            chosen = instance_id or tv.get_dataframe(table, rows=0, columns=[]).attrs["instance_id"]
            info = tv.get_descriptions(table, chosen)
            facts |= {
                "instance": {name: info[name] for name in _SHOWN},
                "columns": {each["name"]: each["type"] for each in info["schema"]},
                "builders": tv.get_builders(table, chosen),
                "code": tv.get_code_modules(table, chosen),
            }
            if tv.get_descriptions(table).get("checks"):
                facts["checks"] = tv.get_checks(table, instance_id).to_dict("records")
        return _document(facts, offset)

    @_offers("table columns instance_id offset limit.rows")
    def read_rows(self, table: str, offset: int, limit: int, **given: Any) -> str:
        """Rows of a table's latest instance. Pass the answer's instance_id when asking for further pages."""
        frame = self._tv.get_dataframe(table, rows=slice(offset, offset + limit + 1), **given)
        return _page(frame, offset, limit, instance_id=frame.attrs.get("instance_id"))

    def query(self, sql: str, offset: Offset = 0, limit: Limit = 50) -> str:
        """Run one SELECT in DuckDB's dialect. Order it, if you will ask for further pages.

        It sees each table's latest instance, and the metadata tables _tables, _instances, _operations,
        _lineage, _builders, _code, _calls and _corrections. Read a long cell in parts, with substr.
        """
        paged = f"SELECT * FROM (\n{_without_end(sql)}\n) LIMIT {limit + 1} OFFSET {offset}"
        return _page(self._tv.sql(paged), offset, limit)

    @_offers("table key column instance_id depth offset")
    def explain(self, table: str, offset: int, **given: Any) -> str:
        """Who or what made one cell, with which code, prompt and source cells, when, and at what cost."""
        return _document(self._tv.explain(table, **given).to_dict(), offset)

    @_offers("table old new offset limit corrections")
    def diff(self, table: str, offset: int, limit: int, **given: Any) -> str:
        """The rows and cells that differ between two instances (ids or versions), by default the last two."""
        frame = self._tv.diff(table, **given)
        ids = {name: frame.attrs[name] for name in ("old", "new")}
        files = {f"changed_{name}": list(frame.attrs[name]) for name in ("builders", "code")}
        return _page(frame.iloc[offset:], offset, limit, **ids, **files, total=len(frame))

    @_offers("table.optional column.optional direction offset")
    def lineage(self, table: str | None, offset: int, **given: Any) -> str:
        """What a table or column was made from, and what is made from it. With no table, the whole vault."""
        return _document(self._tv.lineage(table, **given).to_dict(), offset)

    def audit(self, offset: Offset = 0) -> str:
        """Spend and writes by author, and unusual log entries."""
        return _document(self._tv.audit().to_dict(), offset)

    def get_process(self, process_id: str, wait: Wait = 0, offset: Offset = 0) -> str:
        """An operation's status, counts, cost and error."""
        return _document(self._agent.process(process_id, wait), offset)

    def plan(self, table: str | None = None, version: str | None = None, offset: Offset = 0) -> str:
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
        return _document(self._agent.start(run, wait))

    def create_table(self, table: str, description: str) -> str:
        """Create an empty table."""
        return self._done(self._tv.create_table(table, description=description))

    @_offers("table rows.ingest description.ingest primary_key mode checks")
    def ingest_rows(self, table: str, rows: list[dict[str, Any]], **given: Any) -> str:
        """Commit these rows as the next instance of a table, which is made if need be."""
        return self._done(self._tv.ingest(table, rows or pd.DataFrame(), **given))

    @_offers(
        "table rows.build columns.build where primary_key explode spread samples version checks "
        "description execute on_error wait"
    )
    def build(self, table: str, execute: bool, on_error: str, wait: float, **given: Any) -> str:
        """Make a table that follows its sources: filter, join, group or explode them, and add columns."""
        if not execute:
            return self._done(self._tv.build(table, execute=False, **given))
        return self._start(partial(self._tv.build, table, on_error=on_error, **given), wait)

    def create_draft(
        self, table: str, version: str | None = None, copy: bool = False, description: str = ""
    ) -> str:
        """Open a draft for builders, replacing an open one. `copy` starts from the latest instance's."""
        return self._done(self._tv.create_instance(table, version, copy=copy, description=description))

    def write_builder(self, table: str, name: str, text: str, version: str | None = None) -> str:
        """Create or replace one of a draft's builders, as YAML. describe_table shows examples."""
        return self._done(self._tv.create_builder_file(table, name, version, text=text))

    def write_module(self, name: str, text: str) -> str:
        """Create or replace a Python module that builders can name as their code_module."""
        return self._done(self._tv.create_code_module(name, text=text))

    @_offers("table version rows.preview sample.preview seed")
    def preview(self, table: str, **given: Any) -> str:
        """Compute a draft's first rows, or a sample. It commits nothing, and executions reuse its calls."""
        with self._agent.spending() as cap:
            return _page(self._tv.preview(table, max_cost=cap, **given), 0, given["sample"] or given["rows"])

    @_offers("table version offset gold sample seed against")
    def score(self, table: str, offset: int, **given: Any) -> str:
        """Measure a draft or version against gold labels, or else against the corrections."""
        with self._agent.spending() as cap:
            return _document(self._tv.score(table, max_cost=cap, **given).to_dict(), offset)

    @_offers("table column offset gold.improve version.improve teacher seed")
    def improve(self, table: str, offset: int, **given: Any) -> str:
        """Write a draft of a model's column with examples from checked rows. Scores it on unseen rows."""
        with self._agent.spending() as cap:
            return _document(self._tv.improve(table, max_cost=cap, **given).to_dict(), offset)

    def promote(self, table: str | None, version: str) -> str:
        """Make a version the one that readers and other tables get. With no table, in all that have it."""
        return self._done(self._tv.promote(table, version))

    @_offers("table version on_error wait")
    def execute(self, table: str, wait: float, **given: Any) -> str:
        """Run a draft, or else the version's latest builders, and commit an instance.

        If the answer says running, follow it with get_process. To go on after a failure or a pause,
        execute again: finished calls are never paid for twice.
        """
        return self._start(partial(self._tv.execute_instance, table, **given), wait)

    def refresh(self, table: str | None = None, version: str | None = None, wait: Wait = 30) -> str:
        """Execute what is stale, upstream first: all tables, or one and its sources."""
        return self._start(lambda **options: self._tv.refresh(table, version, **options)[0], wait)

    def pull(self) -> str:
        """Take in what the vault's default remote has, and merge it. No call is made."""
        return self._done(self._tv.pull())

    def stop_process(self, process_id: str) -> str:
        """End an unfinished operation and its children. Its finished calls are kept."""
        return self._done(self._tv.stop_process(process_id))

    @_offers("table key column value reason anyway")
    def correct(self, table: str, anyway: bool, **given: Any) -> str:
        """Set one cell. It survives new prompts and code, and lapses if its source cells change."""
        try:
            return self._done(self._tv.correct(table, strict=not anyway, **given))
        except DoubtfulValueError as doubt:
            advice = "Nothing was changed. If you mean it, call again with anyway."
            raise ArgumentError(f"{doubt} {advice}") from None

    def confirm(self, table: str, keys: list[Key], column: str, reason: Reason) -> str:
        """Record that cells are right as they are. They then keep their values, as corrected cells do."""
        return self._done(self._tv.confirm(table, keys, column, reason=reason))

    def withdraw_correction(self, table: str, key: Key, column: str) -> str:
        """End a correction, and put the computed value back."""
        return self._done(self._tv.withdraw_correction(table, key, column))
