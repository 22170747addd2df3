"""The tools that need `allow_write`. Their docstrings are what the agent reads."""

from functools import partial
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field

from tablevault.errors import ArgumentError, DoubtfulValueError
from tablevault.mcp import pages
from tablevault.mcp.agent import Agent
from tablevault.mcp.pages import Limit, Offset
from tablevault.mcp.reading import Key, Wait
from tablevault.store.names import UNNAMED


class Writing:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def _done(self, process_id: str) -> str:
        return pages.document(self._agent.vault.get_process(process_id).to_dict())

    def create_table(self, table: str, description: str) -> str:
        """Create an empty table."""
        return self._done(self._agent.vault.create_table(table, description=description))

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
            self._agent.vault.ingest(
                table, frame, primary_key=primary_key, description=description, mode=mode
            )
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
            self._agent.vault.build,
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
        return pages.document(
            self._agent.start(lambda cap: build(background=True, on_error=on_error, max_cost=cap), wait)
        )

    def create_draft(
        self, table: str, version: str = "base", copy: bool = False, description: str = ""
    ) -> str:
        """Open a draft for builders, replacing an open one. `copy` starts from the latest instance's."""
        return self._done(
            self._agent.vault.create_instance(table, version, copy=copy, description=description)
        )

    def write_builder(self, table: str, name: str, text: str, version: str = "base") -> str:
        """Create or replace one of a draft's builders, as YAML. describe_table shows examples."""
        return self._done(self._agent.vault.create_builder_file(table, name, version, text=text))

    def write_module(self, name: str, text: str) -> str:
        """Create or replace a Python module that builders can name as their code_module."""
        return self._done(self._agent.vault.create_code_module(name, text=text))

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
            frame = self._agent.vault.preview(
                table, version, rows=rows, sample=sample, seed=seed, max_cost=cap
            )
            return pages.rows(frame, 0, sample or rows)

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
            score = self._agent.vault.score(
                table, version, gold=gold, sample=sample, seed=seed, against=against, max_cost=cap
            )
            return pages.document(score.to_dict(), offset)

    def promote(self, table: str, version: str | None) -> str:
        """Make a version the one that readers and other tables get. With null, the last committed is."""
        return self._done(self._agent.vault.promote(table, version))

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

        def run(cap: float | None) -> str:
            tv = self._agent.vault
            return tv.execute_instance(table, version, background=True, on_error=on_error, max_cost=cap)

        return pages.document(self._agent.start(run, wait))

    def refresh(self, table: str | None = None, wait: Wait = 30) -> str:
        """Execute what is stale, upstream first: all tables, or one and its sources."""

        def run(cap: float | None) -> str:
            return self._agent.vault.refresh(table, background=True, max_cost=cap)[0]

        return pages.document(self._agent.start(run, wait))

    def pull(self) -> str:
        """Take in what the vault's default remote has, and merge it. No call is made."""
        return self._done(self._agent.vault.pull())

    def stop_process(self, process_id: str) -> str:
        """End an unfinished operation and its children. Its finished calls are kept."""
        return self._done(self._agent.vault.stop_process(process_id))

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
            return self._done(
                self._agent.vault.correct(table, key, column, value, reason=reason, strict=not anyway)
            )
        except DoubtfulValueError as doubt:
            raise ArgumentError(
                f"{doubt} Nothing was changed. If you mean it, call again with anyway."
            ) from None

    def confirm(
        self, table: str, keys: list[Key], column: str, reason: Annotated[str, Field(min_length=1)]
    ) -> str:
        """Record that cells are right as they are. They then keep their values, as corrected cells do."""
        return self._done(self._agent.vault.confirm(table, keys, column, reason=reason))

    def withdraw_correction(self, table: str, key: Key, column: str) -> str:
        """End a correction, and put the computed value back."""
        return self._done(self._agent.vault.withdraw_correction(table, key, column))
