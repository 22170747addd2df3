"""Every argument and option of the command line, declared once.

A parameter's name is that of the library's argument, where there is one. When commands describe the same
argument differently, a suffix tells the variants apart: `version.written` is passed on as `version`.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import not_
from pathlib import Path
from typing import Any

import typer

from tablevault.errors import ArgumentError
from tablevault.models.services import EXAMPLE_MODEL


@dataclass(frozen=True)
class Parameter:
    kind: Any
    info: Any
    """Typer's `Argument` or `Option`."""
    parse: Callable[[Any], Any] | None = None
    """Turns what was typed into what the library takes."""


def _argument(metavar: str, help: str, kind: Any = str) -> Parameter:
    """A positional argument, which is optional if its `metavar` is in brackets."""
    return Parameter(kind, typer.Argument(None if metavar[0] == "[" else ..., metavar=metavar, help=help))


def _option(usage: str, help: str, kind: Any = str, default: Any = None, **settings: Any) -> Parameter:
    """An option that takes a value. `usage` is its flags and then a word for the value: `--rows -n N`."""
    *flags, metavar = usage.split()
    return Parameter(kind, typer.Option(default, *flags, metavar=metavar, help=help, **settings))


def _repeatable(usage: str, help: str, parse: Callable[[list[str]], Any] | None = None) -> Parameter:
    return Parameter(list[str], _option(usage, f"{help} Repeatable.").info, parse)


def _flag(flags: str, help: str, default: bool | None = False, **settings: Any) -> Parameter:
    return Parameter(bool, typer.Option(default, *flags.split(), help=help, **settings))


def _negative_flag(flag: str, help: str) -> Parameter:
    """A flag that sets an argument to false."""
    return Parameter(bool, _flag(flag, help).info, not_)


def _parse_dtypes(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise ArgumentError(f'--dtype takes COLUMN=TYPE, such as age=int, not "{pair}"')
    return {name: kind for name, _, kind in (pair.rpartition("=") for pair in pairs)}


def _parse_gold(given: list[str]) -> str | dict[str, str]:
    if len(given) == 1 and given[0].startswith("<<"):
        return given[0]
    pairs = [each.partition("=") for each in given]
    if any(not equals or column.startswith("<<") for column, equals, _ in pairs):
        forms = "a reference, as '<<bank.label[self.key]>>', or COLUMN=REFERENCE for each column"
        raise ArgumentError(f"--gold takes {forms}")
    return {column: reference for column, _, reference in pairs}


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"tablevault {version('tablevault-engine')}")
        raise typer.Exit


_PLACE = "A folder, or an s3://, gs:// or az:// URL"

PARAMETERS = {
    # The program's own
    "release": _flag("--version", "Print the release.", is_eager=True, callback=_print_version),
    "vault": _option(
        "--vault DIR", "The vault. Default: TABLEVAULT_PATH, else this folder if it is a vault, else ./vault."
    ),
    "author": _option("--author NAME", "Default: TABLEVAULT_AUTHOR, else the login name."),
    # Shared by many commands
    "table_name": _argument("TABLE", "A table's name."),
    "table_name.optional": _argument("[TABLE]", "A table's name."),
    "column": _argument("COLUMN", "A column's name."),
    "key": _argument("KEY", "The row's primary key."),
    "json_key": _flag("--json-key", "KEY is JSON; a key of several columns is a list, as '[\"a.txt\", 0]'."),
    "instance_id": _option("--instance ID", "Take this instance, and not the latest."),
    "version": _option("--version NAME", "The version. By default the current one."),
    "version.read": _option("--version NAME", "Take the latest instance of this version."),
    "description": _option("--description TEXT", "What it is, or why."),
    "process_id": _option("--process-id ID", "The operation's id; an unfinished one is resumed."),
    "primary_key": _repeatable("--primary-key --key COLUMN", "A column of the primary key."),
    "dtypes": _repeatable("--dtype COLUMN=TYPE", "A column's type.", _parse_dtypes),
    "sample": _option("--sample N", "Take this many rows of the random sample.", int),
    "seed": _option("--seed N", "Which random sample.", int, 0),
    "yes": _flag("--yes -y", "Do not ask for confirmation."),
    "full": _flag("--full", "Print whole cells, one under another."),
    "as_json": _flag("--json", "Print JSON."),
    # Executing
    "force_execute": _flag("--force", "Make every call again, even those on record."),
    "on_error": _option("--on-error MODE", "When a row fails: fail (roll back), pause or continue."),
    "max_cost": _option("--max-cost USD", "Start no call past this much spend.", float),
    "executor": _option("--executor NAME", "Make the calls in: processes or ray."),
    "checks": _repeatable("--check SQL", "What the table must meet to be published. It is kept."),
    "skip_checks": _option("--skip-checks REASON", "Publish even if a check fails."),
    # Reading a table file
    "format": _option("--format NAME", "csv, tsv, excel, json, jsonl or parquet."),
    "encoding": _option("--encoding NAME", "The text encoding, such as cp1251."),
    "delimiter": _option("--delimiter CHAR", "Between cells: a character, or tab."),
    "decimal": _option("--decimal CHAR", "The decimal mark: . or ,"),
    "date_order": _option("--date-order ORDER", "dmy or mdy."),
    "ragged": _option("--ragged MODE", "For rows of another width: error, pad or skip."),
    "header_row": _option("--header-row N", "The line of the column names, from 1; 0 for none.", int),
    "totals_row": _option("--totals-row MODE", "For a last row of totals: skip or keep."),
    "text_columns": _repeatable("--text-columns COLUMN", "Keep it as text; '*' for all."),
    "null_values": _repeatable("--null-values TEXT", "A cell text that means null."),
    "sheet": _option("--sheet NAME", "A sheet's name."),
    "sheet_number": _option("--sheet-number N", "A sheet's position, from 1.", int),
    "records_key": _option("--records-key KEY", "The key of the JSON object that holds the rows."),
    # The everyday commands
    "folder.init": _argument("[DIR]", "Where; by default as for --vault."),
    "source": _argument("SOURCE", "A folder, a zip, table files, a pattern or URL; - for stdin.", list[str]),
    "query.db": _option("--query SQL", "The rows to take, where SOURCE is sqlite:///FILE or postgresql://."),
    "mode": _option("--mode MODE", "replace the rows, append to them, or upsert by key.", default="replace"),
    "glob": _repeatable("--glob PATTERN", "Take only a folder's files that match."),
    "ocr": _flag("--ocr/--no-ocr", "Read a folder's scans and pictures too. The table keeps this.", None),
    "file.build": _argument("[FILE]", "YAML that describes the columns; - for stdin."),
    "rows.build": _option("--rows TABLE", "The table whose keys it takes, or an SQL query."),
    "where.build": _option("--where SQL", "Keep only the rows that meet this."),
    "primary_key.build": _repeatable("--primary-key COLUMN", "A column of its key, if that cannot be told."),
    "explode": _repeatable("--explode COLUMN", "Give a row for each item of these lists."),
    "spread": _flag("--spread", "With --explode: a column for each field.", None),
    "samples": _option("--samples N", "Give N rows for each source row.", int),
    "execute": _negative_flag("--draft", "Only write the draft, to plan or preview."),
    "folder.run": _argument("FOLDER", "The workflow folder."),
    "dry_run": _flag("--dry-run", "Only count the calls, and estimate their cost."),
    "check": _flag("--check", "Exit with 1 if any table is stale."),
    "rows.preview": _option("--rows -n N", "How many rows.", int, 5),
    "on_error.preview": _option("--on-error MODE", "When a row fails: fail or continue.", default="fail"),
    # Reading
    "columns": _repeatable("--column -c COLUMN", "Only this column."),
    "rows.show": _option("--rows -n N", "How many rows. Default: 20 in a terminal, else all.", int, min=0),
    "offset": _option("--offset N", "Skip this many rows.", int, 0, min=0),
    "process_id.show": _option("--process-id ID", "Show what your unfinished execution has made so far."),
    "version.instances": _option("--version NAME", "Only those of this version."),
    "instance_id.describe": _option("--instance ID", "An instance of TABLE."),
    "name.only": _option("--name NAME", "Print only this one."),
    "reference": _argument("REFERENCE", "Such as '<<docs.text[index::0]>>'."),
    "query": _argument("QUERY", "A SELECT; - for stdin."),
    "parameters": _repeatable("--parameter TEXT", "The value of the next ?."),
    "timeout.sql": _option("--timeout SECONDS", "Give up after this long.", float, 30),
    "memory_limit": _option("--memory-limit SIZE", "The most memory to use.", default="2GB"),
    "output": _option("--output -o FILE", "Write the result to this file."),
    "format.sql": _option("--format NAME", "Write csv, jsonl, parquet or excel. Default: by FILE's suffix."),
    "raw": _flag("--raw", "Do not make CSV safe for spreadsheets."),
    "path": _argument("FILE", "Where to write; - for stdout."),
    "format.export": _option(
        "--format NAME",
        "parquet, csv, jsonl, excel, huggingface, prov or openlineage. Default: by FILE's suffix.",
    ),
    "where.export": _option("--where SQL", "Only the rows that meet this condition."),
    "provenance": _negative_flag("--no-provenance", "Write no provenance file."),
    # History
    "depth": _option("--depth N", "Follow sources this many steps upstream.", int, 12),
    "width": _option("--width N", "Follow this many cells of each reference.", int, 20),
    "against.verdicts": _option("--against ID", "Compare with this instance."),
    "old": _argument("[OLD]", "An instance."),
    "new": _argument("[NEW]", "An instance."),
    "corrections": _negative_flag("--no-corrections", "Compare what the builders gave."),
    "column.optional": _argument("[COLUMN]", "One column."),
    "direction": _option("--direction WAY", "upstream, downstream or both.", default="both"),
    "mermaid": _flag("--mermaid", "Print a Mermaid diagram."),
    "by": _option("--by AUTHOR", "Only this author's entries."),
    "rows.log": _option("--rows -n N", "The last N. Default: 20 in a terminal, else all.", int, min=0),
    # Corrections
    "value": _argument("VALUE", "Converted to the column's type."),
    "json_value": _flag("--json-value", "VALUE is JSON, such as null or a list."),
    "reason.correct": _option("--reason TEXT", "Why it is corrected."),
    "keys": _argument("KEY...", "The rows' primary keys.", list[str]),
    "reason.confirm": _option("--reason TEXT", "How they were checked."),
    "gold": _repeatable(
        "--gold [COLUMN=]REFERENCE", "Each row's right value, as <<bank.label[self.key]>>.", _parse_gold
    ),
    "against.score": _option("--against NAME", "Compare with this version."),
    "gold.improve": _option("--gold REFERENCE", "Each row's right value, as {bank.label}."),
    "version.improve": _option("--version NAME", "The draft's version.", default="improved"),
    "teacher": _option("--teacher MODEL", "A model that rewrites the instructions too."),
    "version.promote": _argument("[VERSION]", "The version."),
    "all_tables": _flag("--all", "Every table that has the version. Give only the VERSION."),
    # Operations
    "process_id.required": _argument("ID", "An operation's id, as `ps` lists it."),
    "process_id.optional": _argument("[ID]", "An operation's id."),
    "interrupted": _flag("--interrupted", "Resume every interrupted one."),
    "materialize": _flag("--materialize", "Commit what is done as a partial instance."),
    "timeout.wait": _option("--timeout SECONDS", "Give up after this long.", float, min=0),
    # Tables and drafts
    "single_active": _flag("--single-active", "Only its newest instance can be referenced."),
    "has_side_effects": _flag("--has-side-effects", "Its builders have effects outside the vault."),
    "exist_ok": _flag("--exist-ok", "It is no error if the table exists."),
    "external": _flag("--external", "Open the draft for write-instance."),
    "copy": _flag("--copy", "Start from the latest instance's builders."),
    "origin_id": _option("--origin-id ID", "Start from this instance's builders."),
    "origin_table": _option("--origin-table TABLE", "Where those builders are."),
    "name": _argument("NAME", "The name, without a suffix."),
    "name.optional": _argument("[NAME]", "Default: the source file's name."),
    "source.file": _option("--source PATH", "A file, a folder of them, or - for stdin. Default: a template."),
    "file": _argument("FILE", "A table file."),
    "dependencies": _repeatable("--dependencies TABLE", "A table to record as its source."),
    "new_table_name": _argument("NEW_NAME", "Its new name."),
    "instance_id.required": _argument("ID", "The instance."),
    # Upkeep and sharing
    "dry_run.gc": _flag("--dry-run", "Only say what would be freed."),
    "unused_calls": _flag("--unused-calls", "Also erase the recorded results that no instance uses."),
    "keys.optional": _argument("[KEY]...", "The rows' keys.", list[str]),
    "where.forget": _option("--where SQL", "A condition that chooses the rows."),
    "reason.forget": _option("--reason TEXT", "Why, for the log."),
    "dry_run.forget": _flag("--dry-run", "Only say what would be erased."),
    "remote": _argument("REMOTE", f"{_PLACE}."),
    "remote.optional": _argument("[REMOTE]", f"{_PLACE}; by default the first one used."),
    "tables": _option("--table NAME", "Only this table and what it rests on. Repeat it for more.", list[str]),
    "reclaim": _flag("--reclaim", "Also free the space there that nothing needs."),
    "only": _option("--only calls", "Take just the recorded calls."),
    "folder.clone": _argument("[FOLDER]", "Where; by default as for --vault."),
    # Models, servers and the demo
    "model": _argument("MODEL", f"Such as {EXAMPLE_MODEL}."),
    "base_url": _option("--base-url URL", "The model's server."),
    "api_key_env": _option("--api-key-env NAME", "The environment variable that holds the key."),
    "is_embedding": _flag("--embedding", "It is an embedding model."),
    "fields": _repeatable(
        "--field NAME=VALUE", "Another builder field, as text, JSON or YAML, such as structured=prompt."
    ),
    "port": _option("--port N", "Default: any free one.", int, 0, min=0, max=65535, show_default=False),
    "open_browser": _negative_flag("--no-open", "Only print the URL; open no browser."),
    "read_only": _flag("--read-only", "Allow no write."),
    "allow_write": _flag("--allow-write", "Let the agent write and execute."),
    "folder.demo": _argument("[FOLDER]", "Your documents. Default: some samples."),
    "model.demo": _option("--model NAME", f"A chat model to ask, such as {EXAMPLE_MODEL}."),
    "base_url.demo": _option("--base-url URL", "That model's server."),
    "embedding_model": _option("--embedding-model NAME", "The local embedding model: a name or a folder."),
}

EXECUTION_OPTIONS = "force_execute on_error max_cost executor skip_checks"
READ_OPTIONS = (
    "format encoding delimiter decimal date_order ragged header_row text_columns null_values "
    "totals_row sheet sheet_number records_key"
)


def pop_read_options(given: dict[str, Any]) -> dict[str, Any]:
    """Take the options that say how to read a table file out of `given`."""
    options = {name: given.pop(name) for name in READ_OPTIONS.split() if name in given}
    if "sheet_number" in options:
        if "sheet" in options:
            raise ArgumentError("give either --sheet or --sheet-number")
        options["sheet"] = options.pop("sheet_number")
    return options


def parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} is not JSON ({error}); text needs double quotes around it") from None


def parse_key(text: str, is_json: bool) -> Any:
    key = parse_json("KEY", text) if is_json else text
    return tuple(key) if isinstance(key, list) else key


def read_input(source: str) -> str:
    """The text of a file, or with `-` of the standard input."""
    try:
        return (sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ArgumentError(f"{'the input' if source == '-' else source} is not UTF-8 text") from None
