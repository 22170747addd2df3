"""Commands that read tables and their files."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tablevault.cli.options import (
    AnyTable,
    AnyVersion,
    Commands,
    Full,
    InstanceId,
    Json,
    Session,
    Table,
    Vault,
    read_input,
)
from tablevault.cli.output import plain_data, say, say_frame, say_frames, say_json, say_names, say_yaml
from tablevault.errors import ArgumentError, NotFoundError, suggest
from tablevault.values.wording import counted

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


SCREENFUL = 20

Name = Annotated[str | None, Option(metavar="NAME", help="Print only this one.")]
Columns = Annotated[
    list[str] | None, Option("--column", "-c", metavar="COLUMN", help="Only this column. Repeatable.")
]
Raw = Annotated[bool, Option("--raw", help="Do not make CSV safe for spreadsheets.")]


def show(
    tv: Vault,
    table: Table,
    columns: Columns = None,
    rows: Annotated[
        int | None,
        Option(
            "--rows", "-n", min=0, metavar="N", help="How many rows. Default: 20 in a terminal, else all."
        ),
    ] = None,
    offset: Annotated[int, Option(min=0, metavar="N", help="Skip this many rows.")] = 0,
    instance_id: InstanceId = None,
    version: AnyVersion = None,
    process_id: Annotated[
        str | None, Option(metavar="ID", help="Show what your unfinished execution has made so far.")
    ] = None,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Print a table's rows."""
    is_screen = sys.stdout.isatty() and not as_json
    limit = SCREENFUL if rows is None and is_screen else rows
    if limit is None and process_id is None:
        reader = tv.iter_batches(table, instance_id, version=version, columns=columns or None)
        say_frames(_dataframes(reader, offset), as_json=as_json, full=full)
        return
    frame = tv.get_dataframe(
        table,
        instance_id,
        version=version,
        columns=columns or None,
        rows=slice(offset, None if limit is None else offset + limit),
        process_id=process_id,
    )
    if not is_screen:
        say_frame(frame, as_json=as_json, full=full)
        return
    footer = f"The first {limit:,} rows; --rows and --offset give others." if len(frame) == limit else ""
    if shown := frame.attrs.get("instance_id"):
        footer = _footer(tv, table, shown, len(frame))
        frame = frame if full else _with_artifact_names(frame, tv.path)
    say_frame(frame, full=full)
    if footer:
        say(footer)


def _dataframes(reader: "pa.RecordBatchReader", offset: int) -> Iterator["pd.DataFrame"]:
    from tablevault.reads.contents import as_dataframe

    for batch in reader:
        yield as_dataframe(batch[offset:])
        offset = max(0, offset - len(batch))


def _footer(tv: Vault, table: str, instance_id: str, shown: int) -> str:
    from tablevault.store.marks import COUNTED

    facts = tv.get_descriptions(table, instance_id)
    footer = f"{shown:,} of {counted(facts['rows'], 'row')} in {instance_id}"
    marked = [
        counted(cells, f"{state} cell")
        for state in COUNTED
        if (cells := sum((each | each.get("other_counts", {})).get(state, 0) for each in facts["schema"]))
    ]
    return f"{footer}\n{' and '.join(marked)}: see `tablevault marks {table}`" if marked else footer


def _with_artifact_names(frame: "pd.DataFrame", vault: Path) -> "pd.DataFrame":
    """Cut to a column's width, every artifact's path would look the same."""
    shown, sep = frame.copy(), re.escape(os.sep)
    folder = re.compile(f"^{re.escape(str(vault))}(?:{sep}[^{sep}]+){{3}}{sep}artifacts{sep}")
    for name, cells in frame.items():
        if any(isinstance(cell, str) and folder.match(cell) for cell in cells):
            shown[name] = cells.str.replace(folder, "", regex=True)
    return shown


def batches(
    session: Session,
    table: Table,
    columns: Columns = None,
    instance_id: InstanceId = None,
    version: AnyVersion = None,
) -> None:
    """Write a table to stdout as an Arrow stream, for another program."""
    import pyarrow as pa

    if sys.stdout.isatty():
        raise ArgumentError("an Arrow stream is not text, so it cannot be shown; redirect it, or use show")
    reader = session.open().iter_batches(table, instance_id, version=version, columns=columns or None)
    writer = pa.ipc.new_stream(sys.stdout.buffer, reader.schema)
    for batch in reader:
        writer.write_batch(batch)
    writer.close()  # not after an error, since it writes the mark for the end of the table


def tables(tv: Vault, as_json: Json = False) -> None:
    """List the names of the tables."""
    say_names(tv.get_tables(), as_json)


def instances(
    tv: Vault,
    table: Table,
    version: Annotated[str | None, Option(metavar="NAME", help="Only those of this version.")] = None,
    as_json: Json = False,
) -> None:
    """List the ids of a table's instances, oldest first."""
    say_names(tv.get_table_instances(table, version), as_json)


def describe(
    tv: Vault,
    table: AnyTable = None,
    instance_id: Annotated[
        str | None, Option("--instance", metavar="ID", help="An instance of TABLE.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the description of the vault, a table or an instance."""
    (say_json if as_json else say_yaml)(tv.get_descriptions(table, instance_id))


def builders(
    tv: Vault,
    table: Table,
    name: Name = None,
    instance_id: InstanceId = None,
    version: AnyVersion = None,
    as_json: Json = False,
) -> None:
    """Print the builders of a draft, or else of an instance."""
    _say_files(tv.get_builders(table, instance_id, version=version), name, ".yaml", as_json)


def code(
    tv: Vault,
    table: AnyTable = None,
    name: Name = None,
    instance_id: InstanceId = None,
    version: AnyVersion = None,
    as_json: Json = False,
) -> None:
    """Print the vault's modules, or those that a table ran."""
    _say_files(tv.get_code_modules(table, instance_id, version=version), name, ".py", as_json)


def _say_files(texts: dict[str, str], name: str | None, suffix: str, as_json: bool) -> None:
    if name is not None:
        name = name.removesuffix(suffix)
        if name not in texts:
            raise NotFoundError(f'there is no "{name}{suffix}".{suggest(name, texts)}')
        texts = {name: texts[name]}
    if as_json:
        say_json(texts)
    elif name is not None:
        say(texts[name].removesuffix("\n"))
    elif texts:
        say("\n\n".join(f"# {each}{suffix}\n{text.rstrip()}" for each, text in texts.items()))


def artifacts(
    tv: Vault,
    table: Table,
    instance_id: InstanceId = None,
    version: AnyVersion = None,
    as_json: Json = False,
) -> None:
    """Print the path of an instance's artifact folder."""
    (say_json if as_json else say)(str(tv.get_artifact_folder(table, instance_id, version=version)))


def tree(
    tv: Vault,
    table: AnyTable = None,
    instance_id: InstanceId = None,
    version: AnyVersion = None,
    as_json: Json = False,
) -> None:
    """Draw the files of the vault, a table, a draft or an instance."""
    (say_json if as_json else say)(str(tv.get_file_tree(table, instance_id, version=version)))


def resolve(
    tv: Vault,
    reference: Annotated[str, Argument(metavar="REFERENCE", help="Such as '<<docs.text[index::0]>>'.")],
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Print the value of a reference."""
    import pandas as pd

    from tablevault.values.text import as_text

    value = tv.resolve(reference)
    if as_json:
        say_json(value)
    elif isinstance(value, pd.DataFrame | pd.Series):
        say_frame(pd.DataFrame(value), full=full)
    else:
        say(as_text(plain_data(value)))


def sql(
    tv: Vault,
    query: Annotated[str, Argument(metavar="QUERY", help="A SELECT; - for stdin.")],
    parameters: Annotated[
        list[str] | None, Option("--parameter", metavar="TEXT", help="The value of the next ?. Repeatable.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="Give up after this long.")] = 30,
    memory_limit: Annotated[str, Option(metavar="SIZE", help="The most memory to use.")] = "2GB",
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="Write the result to this file.")
    ] = None,
    format: Annotated[
        str | None,
        Option(metavar="NAME", help="Write csv, jsonl, parquet or excel. Default: by FILE's suffix."),
    ] = None,
    raw: Raw = False,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Query the tables and their metadata."""
    write = None
    if output is not None or format is not None:
        from tablevault.reads.export.output import result_writer

        output = "-" if output is None else output
        _check_json(output, as_json)
        write = result_writer(output, tv.path, format, raw)
    elif raw:
        raise ArgumentError("--raw applies to CSV only; add --format csv")
    frame = tv.sql(
        read_input(query) if query == "-" else query,
        parameters=parameters or None,
        timeout=timeout,
        memory_limit=memory_limit,
    )
    if write:
        say_names([str(each) for each in write(frame)], as_json)
    else:
        say_frame(frame, as_json=as_json, full=full)


def export(
    session: Session,
    table: Table,
    path: Annotated[str, Argument(metavar="FILE", help="Where to write; - for stdout.")],
    format: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="parquet, csv, jsonl, excel, huggingface, prov or openlineage. Default: by FILE's suffix.",
        ),
    ] = None,
    columns: Columns = None,
    where: Annotated[
        str | None, Option(metavar="SQL", help="Only the rows that meet this condition.")
    ] = None,
    no_provenance: Annotated[bool, Option("--no-provenance", help="Write no provenance file.")] = False,
    raw: Raw = False,
    instance_id: InstanceId = None,
    version: AnyVersion = None,
    as_json: Json = False,
) -> None:
    """Write a table to a file, with its provenance beside it."""
    _check_json(path, as_json)
    paths = session.open().export(
        table,
        path,
        instance_id=instance_id,
        version=version,
        format=format,
        raw=raw,
        columns=columns or None,
        where=where,
        provenance=not no_provenance,
    )
    say_names([str(each) for each in paths], as_json)


def _check_json(path: str, as_json: bool) -> None:
    if path == "-" and as_json:
        raise ArgumentError(
            "--json lists the files written, and stdout is none; for JSON rows, use --format jsonl"
        )


COMMANDS: Commands = [
    show,
    batches,
    tables,
    instances,
    describe,
    builders,
    code,
    artifacts,
    tree,
    resolve,
    sql,
    export,
]
