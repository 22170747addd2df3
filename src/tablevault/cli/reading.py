"""Commands that only read: tables and their files, where data came from, and who did what."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tablevault.cli.command import Section, Session, Vault
from tablevault.cli.output import SCREENFUL, Output, plain_data, say, say_json
from tablevault.cli.parameters import parse_key, read_input
from tablevault.errors import ArgumentError, NotFoundError, counted, suggest

if TYPE_CHECKING:
    import pandas as pd

READING = Section("Reading")
HISTORY = Section("History")


@READING.command("table_name columns rows.show offset instance_id version.read process_id.show full as_json")
def show(tv: Vault, rows: int | None, offset: int, out: Output, **given: Any) -> None:
    """Print a table's rows."""
    from tablevault.reads.listing import with_artifact_names

    is_screen = sys.stdout.isatty() and not out.as_json
    limit = SCREENFUL if rows is None and is_screen else rows
    if limit is None and "process_id" not in given:
        out.frames(_from_row(tv._iter_dataframes(**given), offset))
        return
    frame = tv.get_dataframe(**given, rows=slice(offset, None if limit is None else offset + limit))
    if not is_screen:
        out.frame(frame)
        return
    footer = f"The first {limit:,} rows; --rows and --offset give others." if len(frame) == limit else ""
    if shown := frame.attrs.get("instance_id"):
        footer = _footer(tv, given["table_name"], shown, len(frame))
        frame = frame if out.full else with_artifact_names(frame, tv._store.layout)
    out.frame(frame)
    if footer:
        say(footer)


def _from_row(frames: Iterator["pd.DataFrame"], offset: int) -> Iterator["pd.DataFrame"]:
    for frame in frames:
        yield frame.iloc[offset:].reset_index(drop=True)
        offset = max(0, offset - len(frame))


def _footer(tv: Vault, table: str, instance_id: str, shown: int) -> str:
    from tablevault.store.marks import COUNTED

    info = tv._instance(table, instance_id).info
    footer = f"{shown:,} of {counted(info.rows, 'row')} in {instance_id}"
    marked = [counted(info.count(state), f"{state} cell") for state in COUNTED if info.count(state)]
    return f"{footer}\n{' and '.join(marked)}: see `tablevault marks {table}`" if marked else footer


@READING.command("table_name columns instance_id version.read")
def batches(session: Session, **given: Any) -> None:
    """Write a table to stdout as an Arrow stream, for another program."""
    import pyarrow as pa

    if sys.stdout.isatty():
        raise ArgumentError("an Arrow stream is not text, so it cannot be shown; redirect it, or use show")
    reader = session.tv.iter_batches(**given)
    writer = pa.ipc.new_stream(sys.stdout.buffer, reader.schema)
    for batch in reader:
        writer.write_batch(batch)
    writer.close()  # not after an error, since it writes the mark for the end of the table


@READING.command("as_json")
def tables(tv: Vault, out: Output) -> None:
    """List the names of the tables."""
    out.names(tv.get_tables())


@READING.command("table_name version.instances as_json")
def instances(tv: Vault, out: Output, **given: Any) -> None:
    """List the ids of a table's instances, oldest first."""
    out.names(tv.get_table_instances(**given))


@READING.command("table_name.optional instance_id.describe as_json")
def describe(tv: Vault, out: Output, **given: Any) -> None:
    """Print the description of the vault, a table or an instance."""
    out.yaml(tv.get_descriptions(**given))


@READING.command("table_name name.only instance_id version.read as_json")
def builders(tv: Vault, name: str | None, out: Output, **given: Any) -> None:
    """Print the builders of a draft, or else of an instance."""
    _say_files(tv.get_builders(**given), name, ".yaml", out)


@READING.command("table_name.optional name.only instance_id version.read as_json")
def code(tv: Vault, name: str | None, out: Output, **given: Any) -> None:
    """Print the vault's modules, or those that a table ran."""
    _say_files(tv.get_code_modules(**given), name, ".py", out)


def _say_files(texts: dict[str, str], name: str | None, suffix: str, out: Output) -> None:
    if name is not None:
        name = name.removesuffix(suffix)
        if name not in texts:
            raise NotFoundError(f'there is no "{name}{suffix}".{suggest(name, texts)}')
        out.value({name: texts[name]}, texts[name].removesuffix("\n"))
    elif texts or out.as_json:
        files = [f"# {each}{suffix}\n{text.rstrip()}" for each, text in texts.items()]
        out.value(texts, "\n\n".join(files))


@READING.command("table_name instance_id version.read as_json")
def artifacts(tv: Vault, out: Output, **given: Any) -> None:
    """Print the path of an instance's artifact folder."""
    out.value(tv.get_artifact_folder(**given))


@READING.command("table_name.optional instance_id version.read as_json")
def tree(tv: Vault, out: Output, **given: Any) -> None:
    """Draw the files of the vault, a table, a draft or an instance."""
    out.value(tv.get_file_tree(**given))


@READING.command("reference full as_json")
def resolve(tv: Vault, reference: str, out: Output) -> None:
    """Print the value of a reference."""
    import pandas as pd

    from tablevault.values.text import as_text

    value = tv.resolve(reference)
    if out.as_json:
        say_json(value)
    elif isinstance(value, pd.DataFrame | pd.Series):
        out.frame(pd.DataFrame(value))
    else:
        say(as_text(plain_data(value)))


@READING.command("query parameters timeout.sql memory_limit output format.sql raw full as_json")
def sql(tv: Vault, query: str, raw: bool, out: Output, **given: Any) -> None:
    """Query the tables and their metadata."""
    write = None
    if "output" in given or "format" in given:
        from tablevault.reads.export.output import result_writer

        output = given.pop("output", "-")
        _check_json(output, out)
        write = result_writer(output, tv.path, given.pop("format", None), raw)
    elif raw:
        raise ArgumentError("--raw applies to CSV only; add --format csv")
    frame = tv.sql(read_input(query) if query == "-" else query, **given)
    if write:
        out.names(write(frame))
    else:
        out.frame(frame)


@READING.command(
    "table_name path format.export columns where.export provenance raw instance_id version.read as_json"
)
def export(session: Session, out: Output, **given: Any) -> None:
    """Write a table to a file, with its provenance beside it."""
    _check_json(given["path"], out)
    out.names(session.tv.export(**given))


def _check_json(path: str, out: Output) -> None:
    if path == "-" and out.as_json:
        advice = "for JSON rows, use --format jsonl"
        raise ArgumentError(f"--json lists the files written, and stdout is none; {advice}")


@HISTORY.command("table_name key column instance_id json_key depth width as_json")
def explain(tv: Vault, key: str, json_key: bool, out: Output, **given: Any) -> None:
    """Say who or what made a cell, from which sources, at what cost."""
    out.result(tv.explain(key=parse_key(key, json_key), **given))


@HISTORY.command("table_name instance_id full as_json")
def marks(tv: Vault, table_name: str, out: Output, **given: Any) -> None:
    """List the failed cells with their causes, and the corrected ones."""
    cells = tv.get_marks(table_name, **given)
    instance_id = cells.attrs["instance_id"]
    if cells.empty and not out.as_json:
        say("No cell is failed, corrected or written by hand.")
        return
    if names := tv.get_descriptions(table_name, instance_id)["primary_key"]:
        keys = tv.get_dataframe(table_name, instance_id, columns=names, rows=cells["row"].tolist())
        rows = plain_data(keys)
        cells.insert(1, "key", [row[names[0]] if len(names) == 1 else list(row.values()) for row in rows])
    out.frame(cells, wrapped=["key", "note"])


@HISTORY.command("table_name column instance_id sample seed against.verdicts full as_json")
def verdicts(tv: Vault, out: Output, **given: Any) -> None:
    """List a column's verdicts beside the builder's own answers."""
    rows = tv.get_verdicts(**given)
    if out.as_json:
        say_json({**rows.attrs, "rows": plain_data(rows)})
        return
    out.frame(rows)
    say(", ".join(f"{name}: {value}" for name, value in rows.attrs.items() if value is not None))


@HISTORY.command("table_name instance_id as_json")
def costs(tv: Vault, out: Output, **given: Any) -> None:
    """Give the cost of the calls behind each column."""
    out.frame(tv.get_costs(**given))


@HISTORY.command("table_name instance_id full as_json")
def checks(tv: Vault, out: Output, **given: Any) -> None:
    """Run a table's checks, and show the rows that fail them."""
    out.frame(tv.get_checks(**given))


@HISTORY.command("table_name old new corrections full as_json")
def diff(tv: Vault, out: Output, **given: Any) -> None:
    """Compare two instances, by default the last two."""
    cells = tv.diff(**given)
    if out.as_json:
        say_json({**cells.attrs, "cells": plain_data(cells)})
        return
    for kind in ("builders", "code"):
        for patch in cells.attrs[kind].values():
            say(patch.rstrip("\n") + "\n")
    if cells.empty:
        say("No cell differs.")
    else:
        out.frame(cells)


@HISTORY.command("table_name.optional column.optional direction instance_id mermaid as_json")
def lineage(session: Session, mermaid: bool, out: Output, **given: Any) -> None:
    """Show what a table or column reads, and what reads it."""
    if mermaid and out.as_json:
        raise ArgumentError("give either --mermaid or --json")
    graph = session.tv.lineage(**given)
    out.result(graph.to_mermaid() if mermaid else graph)


@HISTORY.command("table_name.optional by rows.log full as_json")
def log(tv: Vault, table_name: str | None, by: str | None, rows: int | None, out: Output) -> None:
    """Print the log of operations, oldest first."""
    entries = tv.get_log()
    if table_name is not None:
        entries = entries[entries["table"].isin(_names_of(tv, table_name, set(entries["table"])))]
    if by is not None:
        entries = entries[entries["author"] == by]
    if rows is None and sys.stdout.isatty() and not out.as_json:
        rows = SCREENFUL
    entries = entries if rows is None else entries.tail(rows)
    if not (out.as_json or out.full):
        entries = entries[["time", "author", "kind", "table", "event", "process_id"]]
        entries = entries.assign(time=[str(each)[:19].replace("T", " ") for each in entries["time"]])
    out.frame(entries, whole=["time", "process_id"])


def _names_of(tv: Vault, table: str, logged: set[str]) -> list[str]:
    """Every name under which the log may list a table, which may since have been renamed or deleted."""
    try:
        facts = tv.get_descriptions(table)
    except NotFoundError:
        if table not in logged:
            raise
        return [table]
    return [table, facts["name"], *facts["aliases"]]


@HISTORY.command("as_json")
def audit(tv: Vault, out: Output) -> None:
    """Sum up spend and writes by author, and list unusual activity."""
    out.result(tv.audit())
