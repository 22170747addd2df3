"""Commands that say where data came from, and who did what."""

import sys
from typing import Annotated

from typer import Argument, Option

from tablevault.cli.options import (
    AnyTable,
    ColumnName,
    Commands,
    Full,
    InstanceId,
    Json,
    JsonKey,
    Key,
    Sample,
    Seed,
    Session,
    Table,
    Vault,
    parse_key,
)
from tablevault.cli.output import plain_data, say, say_frame, say_json, say_result
from tablevault.cli.reading import SCREENFUL
from tablevault.errors import ArgumentError, NotFoundError


def explain(
    tv: Vault,
    table: Table,
    key: Key,
    column: ColumnName,
    instance_id: InstanceId = None,
    json_key: JsonKey = False,
    depth: Annotated[int, Option(metavar="N", help="Follow sources this many steps upstream.")] = 12,
    width: Annotated[int, Option(metavar="N", help="Follow this many cells of each reference.")] = 20,
    as_json: Json = False,
) -> None:
    """Say who or what made a cell, from which sources, at what cost."""
    row = parse_key(key, json_key)
    say_result(tv.explain(table, row, column, instance_id, depth=depth, width=width), as_json)


def marks(
    tv: Vault, table: Table, instance_id: InstanceId = None, full: Full = False, as_json: Json = False
) -> None:
    """List the failed cells with their causes, and the corrected ones."""
    cells = tv.get_marks(table, instance_id)
    instance_id = cells.attrs["instance_id"]
    if cells.empty and not as_json:
        say("No cell is failed, corrected or written by hand.")
        return
    if names := tv.get_descriptions(table, instance_id)["primary_key"]:
        rows = plain_data(tv.get_dataframe(table, instance_id, columns=names, rows=cells["row"].tolist()))
        cells.insert(1, "key", [row[names[0]] if len(names) == 1 else list(row.values()) for row in rows])
    say_frame(cells, as_json=as_json, full=full, wrapped=["key", "note"])


def verdicts(
    tv: Vault,
    table: Table,
    column: ColumnName,
    instance_id: InstanceId = None,
    sample: Sample = None,
    seed: Seed = 0,
    against: Annotated[str | None, Option(metavar="ID", help="Compare with this instance.")] = None,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """List a column's verdicts beside the builder's own answers."""
    rows = tv.get_verdicts(table, column, instance_id, sample=sample, seed=seed, against=against)
    if as_json:
        say_json({**rows.attrs, "rows": plain_data(rows)})
        return
    say_frame(rows, full=full)
    say(", ".join(f"{name}: {value}" for name, value in rows.attrs.items() if value is not None))


def costs(tv: Vault, table: Table, instance_id: InstanceId = None, as_json: Json = False) -> None:
    """Give the cost of the calls behind each column."""
    say_frame(tv.get_costs(table, instance_id), as_json=as_json)


def diff(
    tv: Vault,
    table: Table,
    old: Annotated[str | None, Argument(metavar="[OLD]", help="An instance.")] = None,
    new: Annotated[str | None, Argument(metavar="[NEW]", help="An instance.")] = None,
    computed: Annotated[bool, Option("--no-corrections", help="Compare what the builders gave.")] = False,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Compare two instances, by default the last two."""
    cells = tv.diff(table, old, new, corrections=not computed)
    files = {kind: cells.attrs[kind] for kind in ("builders", "code")}
    if as_json:
        say_json({**cells.attrs, "cells": plain_data(cells)})
        return
    for patches in files.values():
        for patch in patches.values():
            say(patch.rstrip("\n") + "\n")
    if cells.empty:
        say("No cell differs.")
    else:
        say_frame(cells, full=full)


def lineage(
    session: Session,
    table: AnyTable = None,
    column: Annotated[str | None, Argument(metavar="[COLUMN]", help="One column.")] = None,
    direction: Annotated[str, Option(metavar="WAY", help="upstream, downstream or both.")] = "both",
    instance_id: InstanceId = None,
    mermaid: Annotated[bool, Option("--mermaid", help="Print a Mermaid diagram.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a table or column reads, and what reads it."""
    if mermaid and as_json:
        raise ArgumentError("give either --mermaid or --json")
    graph = session.open().lineage(table, column, direction=direction, instance_id=instance_id)
    say_result(graph.to_mermaid() if mermaid else graph, as_json)


def log(
    tv: Vault,
    table: AnyTable = None,
    by: Annotated[str | None, Option(metavar="AUTHOR", help="Only this author's entries.")] = None,
    rows: Annotated[
        int | None,
        Option("--rows", "-n", min=0, metavar="N", help="The last N. Default: 20 in a terminal, else all."),
    ] = None,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Print the log of operations, oldest first."""
    entries = tv.get_log()
    if table is not None:
        entries = entries[entries["table"].isin(_names_of(tv, table, set(entries["table"])))]
    if by is not None:
        entries = entries[entries["author"] == by]
    if rows is None and sys.stdout.isatty() and not as_json:
        rows = SCREENFUL
    entries = entries if rows is None else entries.tail(rows)
    if not (as_json or full):
        entries = entries[["time", "author", "kind", "table", "event", "process_id"]]
        entries = entries.assign(time=[str(each)[:19].replace("T", " ") for each in entries["time"]])
    say_frame(entries, as_json=as_json, full=full, whole=["time", "process_id"])


def _names_of(tv: Vault, table: str, logged: set[str]) -> list[str]:
    """Every name under which the log may list a table, which may since have been renamed or deleted."""
    try:
        facts = tv.get_descriptions(table)
    except NotFoundError:
        if table not in logged:
            raise
        return [table]
    return [table, facts["name"], *facts["aliases"]]


def audit(tv: Vault, as_json: Json = False) -> None:
    """Sum up spend and writes by author, and list unusual activity."""
    say_result(tv.audit(), as_json)


COMMANDS: Commands = [explain, marks, verdicts, costs, diff, lineage, log, audit]
