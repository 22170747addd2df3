"""Commands that say where data came from, and who did what."""

import sys
from typing import Annotated

from typer import Argument, Option

from tablevault.cli.grid import say_frame
from tablevault.cli.options import (
    AnyTable,
    ColumnName,
    Full,
    InstanceId,
    Json,
    JsonKey,
    Key,
    Session,
    Table,
    parse_key,
)
from tablevault.cli.output import plain_data, say, say_json, say_result
from tablevault.cli.reading import SCREENFUL
from tablevault.cli.wiring import Command
from tablevault.errors import ArgumentError


def explain(
    session: Session,
    table: Table,
    key: Key,
    column: ColumnName,
    instance_id: InstanceId = None,
    json_key: JsonKey = False,
    as_json: Json = False,
) -> None:
    """Say who or what made a cell, from which sources, at what cost."""
    say_result(session.open().explain(table, parse_key(key, json_key), column, instance_id), as_json)


def diff(
    session: Session,
    table: Table,
    old: Annotated[str | None, Argument(metavar="[OLD]", help="An instance.", show_default=False)] = None,
    new: Annotated[str | None, Argument(metavar="[NEW]", help="An instance.", show_default=False)] = None,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Compare two instances, by default the last two."""
    cells = session.open().diff(table, old, new)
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
    column: Annotated[
        str | None, Argument(metavar="[COLUMN]", help="One column.", show_default=False)
    ] = None,
    direction: Annotated[str, Option(metavar="WAY", help="upstream, downstream or both.")] = "both",
    mermaid: Annotated[bool, Option("--mermaid", help="Print a Mermaid diagram.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a table or column reads, and what reads it."""
    if mermaid and as_json:
        raise ArgumentError("give either --mermaid or --json")
    graph = session.open().lineage(table, column, direction=direction)
    say_result(graph.to_mermaid() if mermaid else graph, as_json)


def log(
    session: Session,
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
    entries = session.open().get_log()
    if table is not None:
        entries = entries[entries["table"] == table]
    if by is not None:
        entries = entries[entries["author"] == by]
    if rows is None and sys.stdout.isatty() and not as_json:
        rows = SCREENFUL
    entries = entries if rows is None else entries.tail(rows)
    if not (as_json or full):
        entries = entries[["time", "author", "kind", "table", "event", "process_id"]]
        entries = entries.assign(time=[str(each)[:19].replace("T", " ") for each in entries["time"]])
    say_frame(entries, as_json=as_json, full=full, whole=["time", "process_id"])


def audit(session: Session, as_json: Json = False) -> None:
    """Sum up spend and writes by author, and list what is worth a look."""
    say_result(session.open().audit(), as_json)


COMMANDS = [Command(explain), Command(diff), Command(lineage), Command(log, ("get-log",)), Command(audit)]
