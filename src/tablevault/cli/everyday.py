"""The everyday commands: create a vault, ingest data, build tables and keep them current."""

from typing import Any

import typer

from tablevault.cli.command import Section, Session, Vault
from tablevault.cli.output import FAILED, Output, say
from tablevault.cli.parameters import EXECUTION_OPTIONS, READ_OPTIONS, pop_read_options, read_input
from tablevault.errors import NotFoundError

EVERYDAY = Section("Everyday")
_NOTHING_CHANGED = "Nothing changed, so no instance was added."


@EVERYDAY.command("folder.init description")
def init(session: Session, folder: str | None, **given: Any) -> None:
    """Create a vault in a new or empty folder."""
    chosen = session.overridden(vault=folder)
    try:
        say(f"{chosen.open().path} is a vault already")
    except NotFoundError:
        say(f"Created a vault in {chosen.open(create=None, **given).path}")
    if chosen.path != Session().path:
        say("Name it to other commands with --vault or TABLEVAULT_PATH.")


@EVERYDAY.command(
    "table_name source query.db mode primary_key glob dtypes ocr checks skip_checks version "
    f"description process_id as_json {READ_OPTIONS}"
)
def ingest(tv: Vault, source: list[str], out: Output, **given: Any) -> None:
    """Bring in documents, table files, or the rows of a database.

    A folder or zip gives file_name, artifact_name and text.
    A table file is CSV, TSV, Excel, JSON, JSONL or Parquet.
    """
    options = pop_read_options(given)
    out.executed(tv.ingest(source=source[0] if len(source) == 1 else source, **given, **options))


@EVERYDAY.command(
    "table_name file.build rows.build where.build primary_key.build explode spread samples checks execute "
    f"version description process_id as_json {EXECUTION_OPTIONS}"
)
def build(session: Session, table_name: str, file: str | None, out: Output, **given: Any) -> None:
    """Make a table from another's rows, or a query's, with some new columns.

    With no FILE, it has all the columns of --rows. FILE maps each column's name to the fields of its
    builder, or to a reference to copy, and may give rows and the options that go with it. For example:

    \b
      genre:
        builder_type: LLMBuilder
        model: openai/gpt-6-luna
        prompt: "Fiction or non-fiction? <<docs.text[self.key]>>"
    """
    if file is not None:
        from tablevault.formats import yaml_file
        from tablevault.writes.build.folder import read_short_file

        label = "the input" if file == "-" else file
        short = read_short_file(yaml_file.parse("columns", label, read_input(file)))
        given = {**short.options, "columns": short.columns, "checks": short.checks, **given}
    tv = session.tv
    if "rows" not in given:
        raise typer.BadParameter("name a table or give a query, here or as rows in FILE", param_hint="--rows")
    done = tv.build(table_name, **given)
    if given["execute"]:
        out.executed(done)
    else:
        out.done(done, f"Wrote the draft of {table_name} ({tv.get_process(done).version})")


@EVERYDAY.command(f"folder.run version dry_run as_json {EXECUTION_OPTIONS}")
def run(tv: Vault, dry_run: bool, out: Output, **given: Any) -> None:
    """Execute what is new or stale in a workflow folder.

    The folder holds *.py modules, and one sub-folder of builder files for each table.
    """
    if dry_run:
        out.result(tv.plan(**_for_plan(given)))
    else:
        out.all_executed(tv.run(**given), _NOTHING_CHANGED)


def _for_plan(given: dict[str, Any]) -> dict[str, Any]:
    """An execution's arguments, without the options that a plan does not take."""
    if given["force_execute"]:
        message = "it cannot price --force, which makes every call again"
        raise typer.BadParameter(message, param_hint="--dry-run")
    return {name: value for name, value in given.items() if name not in EXECUTION_OPTIONS.split()}


@EVERYDAY.command("check as_json")
def status(session: Session, check: bool, out: Output) -> None:
    """List the tables, and say which are stale and why."""
    rows = session.status()
    from tablevault.reads.status import in_brief

    if out.as_json or not rows:
        out.value(rows, "The vault has no tables. `tablevault ingest` adds one.")
    else:
        out.frame(in_brief(rows), whole=["table"], wrapped=["details"])
    if check and any(each["stale"] or each["failed_checks"] for each in rows):
        raise typer.Exit(FAILED)


@EVERYDAY.command("table_name.optional version as_json")
def plan(tv: Vault, out: Output, **given: Any) -> None:
    """Count the calls that an execution would make, and say why.

    With no TABLE, those of a whole refresh.
    """
    out.result(tv.plan(**given))


@EVERYDAY.command("table_name version rows.preview sample seed on_error.preview max_cost full as_json")
def preview(tv: Vault, out: Output, **given: Any) -> None:
    """Compute the first rows, and commit nothing.

    An execution reuses these calls.
    """
    out.frame(tv.preview(**given))


@EVERYDAY.command(f"table_name.optional version dry_run as_json {EXECUTION_OPTIONS}")
def refresh(tv: Vault, dry_run: bool, out: Output, **given: Any) -> None:
    """Execute what is stale, upstream first.

    With TABLE, only that table and its sources. With only --version, every table that has it, drafts too.
    """
    if dry_run:
        out.result(tv.plan(**_for_plan(given), upstream=True))
    else:
        out.all_executed(tv.refresh(**given), _NOTHING_CHANGED)
