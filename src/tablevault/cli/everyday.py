"""The everyday commands: create a vault, ingest data, build tables and keep them current."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from tablevault.cli.options import (
    AnyTable,
    AnyVersion,
    Commands,
    Description,
    DryRun,
    Dtypes,
    Execution,
    Full,
    Json,
    MaxCost,
    PrimaryKey,
    ProcessId,
    ReadFlags,
    Sample,
    Seed,
    Session,
    Table,
    TriedVersion,
    Vault,
    Version,
    WrittenVersion,
    or_unnamed,
    parse_dtypes,
    read_input,
)
from tablevault.cli.output import (
    FAILED,
    say,
    say_all_executed,
    say_done,
    say_executed,
    say_frame,
    say_json,
    say_result,
)
from tablevault.errors import NotFoundError
from tablevault.values.wording import counted

if TYPE_CHECKING:
    from tablevault.writes.build.folder import ShortFile

_NOTHING_CHANGED = "Nothing changed, so no instance was added."


def init(
    session: Session,
    folder: Annotated[str | None, Argument(metavar="[DIR]", help="Where; by default as for --vault.")] = None,
    description: Description = "",
) -> None:
    """Create a vault in a new or empty folder."""
    from tablevault.vault import TableVault

    chosen = Session(vault=folder).over(session)
    try:
        say(f"{chosen.open().path} is a vault already")
    except NotFoundError:
        say(f"Created a vault in {TableVault(chosen.path, chosen.author, description=description).path}")
    if chosen.path != Session().path:
        say("Name it to other commands with --vault or TABLEVAULT_PATH.")


def ingest(
    tv: Vault,
    read_flags: ReadFlags,
    table: Table,
    source: Annotated[
        list[str], Argument(metavar="SOURCE", help="A folder, table files, a pattern or a URL; - for stdin.")
    ],
    mode: Annotated[
        str,
        Option("--mode", metavar="MODE", help="replace the table's rows, append to them, or upsert by key."),
    ] = "replace",
    primary_key: PrimaryKey = None,
    glob: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Take only a folder's files that match. Repeatable.")
    ] = None,
    dtypes: Dtypes = None,
    ocr: Annotated[
        bool | None,
        Option("--ocr/--no-ocr", help="Read a folder's scans and pictures too. The table keeps this."),
    ] = None,
    version: WrittenVersion = None,
    description: Description = "",
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Bring in a folder of documents, or table files.

    A folder gives file_name, artifact_name and text. A file is CSV, TSV, Excel, JSON, JSONL or Parquet.
    """
    done = tv.ingest(
        table,
        source[0] if len(source) == 1 else source,
        mode=mode,
        primary_key=primary_key or None,
        glob=glob or None,
        dtypes=parse_dtypes(dtypes),
        ocr=ocr,
        version=or_unnamed(version),
        description=description,
        process_id=process_id,
        **read_flags.given(),
    )
    say_executed(tv, done, as_json)


def build(
    session: Session,
    execution: Execution,
    table: Table,
    columns: Annotated[
        str | None, Argument(metavar="[FILE]", help="YAML that describes the columns; - for stdin.")
    ] = None,
    rows: Annotated[
        str | None, Option(metavar="TABLE", help="The table whose keys it takes, or an SQL query.")
    ] = None,
    where: Annotated[str | None, Option(metavar="SQL", help="Keep only the rows that meet this.")] = None,
    primary_key: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column of its key, if that cannot be told. Repeatable."),
    ] = None,
    explode: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Give a row for each item of these lists. Repeatable."),
    ] = None,
    spread: Annotated[bool, Option("--spread", help="With --explode: a column for each field.")] = False,
    samples: Annotated[int | None, Option(metavar="N", help="Give N rows for each source row.")] = None,
    draft: Annotated[bool, Option("--draft", help="Only write the draft, to plan or preview.")] = False,
    version: WrittenVersion = None,
    description: Description = "",
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Make a table from another's rows, or a query's, with some new columns.

    With no FILE, it has all the columns of --rows. FILE maps each column's name to the fields of its
    builder, or to a reference to copy, and may give rows and the options that go with it. For example:

    \b
      genre:
        builder_type: LLMBuilder
        model: openai/gpt-6-luna
        prompt: "Fiction or non-fiction? <<docs.text[self.key]>>"
    """
    short = None if columns is None else _read_short_file(columns)
    flags = {
        "rows": rows,
        "where": where,
        "primary_key": primary_key or None,
        "explode": explode or None,
        "spread": spread or None,
        "samples": samples,
    }
    options: dict[str, Any] = (short.options if short else {}) | {
        name: flag for name, flag in flags.items() if flag is not None
    }
    tv = session.open()
    if "rows" not in options:
        raise typer.BadParameter("name a table or give a query, here or as rows in FILE", param_hint="--rows")
    done = tv.build(
        table,
        **options,
        columns=short.columns if short else None,
        execute=not draft,
        version=or_unnamed(version),
        description=description,
        process_id=process_id,
        **execution.given(),
    )
    if draft:
        say_done(tv, done, f"Wrote the draft of {table} ({or_unnamed(version)})", as_json)
    else:
        say_executed(tv, done, as_json)


def _read_short_file(source: str) -> "ShortFile":
    from tablevault.formats import yaml_file
    from tablevault.writes.build.folder import read_short_file

    label = "the input" if source == "-" else source
    return read_short_file(yaml_file.parse("columns", label, read_input(source)))


def run(
    tv: Vault,
    execution: Execution,
    folder: Annotated[str, Argument(metavar="FOLDER", help="The workflow folder.")],
    version: Version = "base",
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Execute what is new or stale in a workflow folder.

    The folder holds *.py modules, and one sub-folder of builder files for each table.
    """
    if dry_run:
        _refuse_force(execution)
        return say_result(tv.plan(version=version, folder=folder), as_json)
    say_all_executed(tv, tv.run(folder, version, **execution.given()), _NOTHING_CHANGED, as_json)


def refresh(
    tv: Vault,
    execution: Execution,
    table: AnyTable = None,
    version: AnyVersion = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Execute what is stale, upstream first.

    With TABLE, only that table and its sources.
    """
    if dry_run:
        _refuse_force(execution)
        return say_result(tv.plan(table, or_unnamed(version), upstream=True), as_json)
    say_all_executed(tv, tv.refresh(table, version, **execution.given()), _NOTHING_CHANGED, as_json)


def _refuse_force(execution: Execution) -> None:
    if execution.force:
        raise typer.BadParameter(
            "it cannot price --force, which makes every call again", param_hint="--dry-run"
        )


def status(
    tv: Vault,
    check: Annotated[bool, Option("--check", help="Exit with 1 if any table is stale.")] = False,
    as_json: Json = False,
) -> None:
    """List the tables, and say which are stale and why."""
    frame = tv.status()
    if as_json:
        say_json(frame)
    elif frame.empty:
        say("The vault has no tables. `tablevault ingest` adds one.")
    else:
        rows = frame.to_dict("records")
        shown = frame[["table", "version", "rows"]].assign(
            state=[_state(row) for row in rows], details=[_details(row) for row in rows]
        )
        say_frame(shown, whole=["table"], wrapped=["details"])
    if check and frame["stale"].any():
        raise typer.Exit(FAILED)


def _state(row: dict[str, Any]) -> str:
    if not isinstance(row["instance_id"], str):
        return "empty"
    return "stale" if row["stale"] else "waiting" if row["stale_upstream"] else "current"


def _details(row: dict[str, Any]) -> str:
    parts = [
        row["reason"],
        row["stale_upstream"] and f"stale upstream: {', '.join(row['stale_upstream'])}",
        row["corrected"] and f"{row['corrected']:,} corrected",
        row["unpushed"] and f"{counted(row['unpushed'], 'instance')} not pushed",
        row["confirmed"] and f"{row['confirmed']:,} confirmed",
        isinstance(row["current"], str) and "promoted",
        row["other_versions"] and f"other versions: {', '.join(row['other_versions'])}",
        row["drafts"] and f"draft: {', '.join(row['drafts'])}",
        row["operation"],
    ]
    return "; ".join(part for part in parts if isinstance(part, str) and part)


def plan(tv: Vault, table: AnyTable = None, version: TriedVersion = None, as_json: Json = False) -> None:
    """Count the calls that an execution would make, and say why.

    With no TABLE, those of a whole refresh.
    """
    say_result(tv.plan(table, or_unnamed(version)), as_json)


def preview(
    tv: Vault,
    table: Table,
    version: TriedVersion = None,
    rows: Annotated[int, Option("--rows", "-n", metavar="N", help="How many rows.")] = 5,
    sample: Sample = None,
    seed: Seed = 0,
    on_error: Annotated[str, Option(metavar="MODE", help="When a row fails: fail or continue.")] = "fail",
    max_cost: MaxCost = None,
    full: Full = False,
    as_json: Json = False,
) -> None:
    """Compute the first rows, and commit nothing.

    An execution reuses these calls.
    """
    frame = tv.preview(
        table, or_unnamed(version), rows=rows, sample=sample, seed=seed, on_error=on_error, max_cost=max_cost
    )
    say_frame(frame, as_json=as_json, full=full)


COMMANDS: Commands = [init, ingest, build, run, status, plan, preview, refresh]
