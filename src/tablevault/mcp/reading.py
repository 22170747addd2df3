"""The tools that every agent has. Their docstrings are what the agent reads."""

from typing import Annotated, Any, Literal

import duckdb
from pydantic import Field, WithJsonSchema

from tablevault.mcp import pages
from tablevault.mcp.agent import Agent
from tablevault.mcp.pages import Limit, Offset
from tablevault.store.names import UNNAMED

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


class Reading:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def list_tables(self, offset: Offset = 0, limit: Limit = 50) -> str:
        """The tables, with their row counts and drafts, and whether each is stale and why."""
        return pages.rows(self._agent.vault.status().iloc[offset:], offset, limit)

    def describe_table(self, table: str, instance_id: str | None = None, offset: Offset = 0) -> str:
        """A table's recent instances, and the columns, key, builders and code of its latest or another."""
        tv = self._agent.vault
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
        return pages.document(facts, offset)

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
        frame = self._agent.vault.get_dataframe(table, instance_id, columns=columns, rows=wanted)
        return pages.rows(frame, offset, limit, instance_id=frame.attrs.get("instance_id"))

    def query(self, sql: str, offset: Offset = 0, limit: Limit = 50) -> str:
        """Run one SELECT in DuckDB's dialect. Order it, if you will ask for further pages.

        It sees each table's latest instance, and the metadata tables _tables, _instances, _operations,
        _lineage, _builders, _code, _calls and _corrections. Read a long cell in parts, with substr.
        """
        paged = f"SELECT * FROM (\n{_without_end(sql)}\n) LIMIT {limit + 1} OFFSET {offset}"
        return pages.rows(self._agent.vault.sql(paged), offset, limit)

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
        explanation = self._agent.vault.explain(table, key, column, instance_id, depth=depth)
        return pages.document(explanation.to_dict(), offset)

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
        frame = self._agent.vault.diff(table, old, new, corrections=corrections)
        ids = {name: frame.attrs[name] for name in ("old", "new")}
        files = {f"changed_{name}": list(frame.attrs[name]) for name in ("builders", "code")}
        return pages.rows(frame.iloc[offset:], offset, limit, **ids, **files, total=len(frame))

    def lineage(
        self,
        table: str | None = None,
        column: str | None = None,
        direction: Literal["upstream", "downstream", "both"] = "both",
        offset: Offset = 0,
    ) -> str:
        """What a table or column was made from, and what is made from it. With no table, the whole vault."""
        return pages.document(self._agent.vault.lineage(table, column, direction=direction).to_dict(), offset)

    def audit(self, offset: Offset = 0) -> str:
        """Spend and writes by author, and unusual log entries."""
        return pages.document(self._agent.vault.audit().to_dict(), offset)

    def get_process(self, process_id: str, wait: Wait = 0, offset: Offset = 0) -> str:
        """An operation's status, counts, cost and error."""
        return pages.document(self._agent.process(process_id, wait), offset)

    def plan(self, table: str | None = None, version: str = UNNAMED, offset: Offset = 0) -> str:
        """The calls that executing would make and reuse, and their likely cost. Runs the index builder.

        With no table, those of a whole refresh.
        """
        with self._agent.spending():
            return pages.document(self._agent.vault.plan(table, version).to_dict(), offset)
