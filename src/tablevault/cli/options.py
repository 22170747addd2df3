"""The arguments and options that several commands share."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import typer
from typer import Argument, Option

from tablevault.errors import ArgumentError, NotFoundError
from tablevault.values.wording import visible

if TYPE_CHECKING:
    from tablevault.vault import TableVault

DEFAULT_VAULT = "vault"

Commands = list[Callable[..., None]]
Vault: TypeAlias = "TableVault"
"""The type of a command's parameter `tv`, named without importing the vault."""

Table = Annotated[str, Argument(metavar="TABLE", help="A table's name.")]
AnyTable = Annotated[str | None, Argument(metavar="[TABLE]", help="A table's name.")]
ColumnName = Annotated[str, Argument(metavar="COLUMN", help="A column's name.")]
Key = Annotated[str, Argument(metavar="KEY", help="The row's primary key.")]
JsonKey = Annotated[
    bool, Option("--json-key", help="KEY is JSON; a key of several columns is a list, as '[\"a.txt\", 0]'.")
]
Version = Annotated[str, Option(metavar="NAME", help="The version.")]
AnyVersion = Annotated[
    str | None, Option("--version", metavar="NAME", help="Take the latest instance of this version.")
]
InstanceId = Annotated[
    str | None, Option("--instance", metavar="ID", help="Take this instance, and not the latest.")
]
Description = Annotated[str, Option(metavar="TEXT", help="What it is, or why.", show_default=False)]
ProcessId = Annotated[
    str | None, Option(metavar="ID", help="The operation's id; an unfinished one is resumed.")
]
PrimaryKey = Annotated[
    list[str] | None,
    Option("--primary-key", "--key", metavar="COLUMN", help="A column of the primary key. Repeatable."),
]
Dtypes = Annotated[
    list[str] | None, Option("--dtype", metavar="COLUMN=TYPE", help="A column's type. Repeatable.")
]
MaxCost = Annotated[float | None, Option(metavar="USD", help="Start no call past this much spend.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Full = Annotated[bool, Option("--full", help="Print whole cells, one under another.")]
WrittenVersion = Annotated[
    str | None, Option("--version", metavar="NAME", help="The version. By default base.")
]
TriedVersion = Annotated[
    str | None, Option("--version", metavar="NAME", help="By default the current version, or else base.")
]
Sample = Annotated[int | None, Option(metavar="N", help="Take this many rows of the random sample.")]
Seed = Annotated[int, Option(metavar="N", help="Which random sample.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only count the calls, and estimate their cost.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")]


@dataclass(frozen=True)
class Session:
    """The options that may come before or after the command's name."""

    vault: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="The vault. Default: TABLEVAULT_PATH, else this folder if it is a vault, else ./vault.",
        ),
    ] = None
    author: Annotated[
        str | None, Option(metavar="NAME", help="Default: TABLEVAULT_AUTHOR, else the login name.")
    ] = None

    def over(self, earlier: "Session") -> "Session":
        return Session(**{**asdict(earlier), **{k: v for k, v in asdict(self).items() if v is not None}})

    @property
    def path(self) -> str:
        if self.vault == "":
            raise ArgumentError("--vault needs a folder")
        from tablevault.store.layout import is_vault

        return self.vault or os.environ.get("TABLEVAULT_PATH") or ("." if is_vault(".") else DEFAULT_VAULT)

    def open(self, **options: Any) -> "TableVault":
        from tablevault.vault import TableVault

        try:
            return TableVault(self.path, self.author, create=False, **options)
        except NotFoundError as error:
            if self.vault:
                raise
            raise NotFoundError(f"{error}, and --vault or TABLEVAULT_PATH names another") from None


@dataclass(frozen=True)
class Execution:
    force: Annotated[bool, Option("--force", help="Make every call again, even those on record.")] = False
    on_error: Annotated[
        str | None, Option(metavar="MODE", help="When a row fails: fail (roll back), pause or continue.")
    ] = None
    max_cost: MaxCost = None
    executor: Annotated[str | None, Option(metavar="NAME", help="Make the calls in: processes or ray.")] = (
        None
    )

    def given(self) -> dict[str, Any]:
        options = {name: value for name, value in asdict(self).items() if value is not None}
        return {"force_execute": options.pop("force"), **options}


@dataclass(frozen=True)
class ReadFlags:
    """How to read a table file."""

    format: Annotated[str | None, Option(metavar="NAME", help="csv, tsv, excel, json, jsonl or parquet.")] = (
        None
    )
    encoding: Annotated[str | None, Option(metavar="NAME", help="The text encoding, such as cp1251.")] = None
    delimiter: Annotated[str | None, Option(metavar="CHAR", help="Between cells: a character, or tab.")] = (
        None
    )
    decimal: Annotated[str | None, Option(metavar="CHAR", help="The decimal mark: . or ,")] = None
    date_order: Annotated[str | None, Option(metavar="ORDER", help="dmy or mdy.")] = None
    ragged: Annotated[
        str | None, Option(metavar="MODE", help="For rows of another width: error, pad or skip.")
    ] = None
    header_row: Annotated[
        int | None, Option(metavar="N", help="The line of the column names, from 1; 0 for none.")
    ] = None
    text_columns: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Keep it as text; '*' for all. Repeatable.")
    ] = None
    null_values: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A cell text that means null. Repeatable.")
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="A sheet's name.")] = None
    sheet_number: Annotated[int | None, Option(metavar="N", help="A sheet's position, from 1.")] = None
    records_key: Annotated[
        str | None, Option(metavar="KEY", help="The key of the JSON object that holds the rows.")
    ] = None

    def given(self) -> dict[str, Any]:
        options = {name: value for name, value in asdict(self).items() if value not in (None, [])}
        if "sheet_number" in options:
            if "sheet" in options:
                raise ArgumentError("give either --sheet or --sheet-number")
            options["sheet"] = options.pop("sheet_number")
        return options


def parse_dtypes(pairs: list[str] | None) -> dict[str, str] | None:
    for pair in pairs or ():
        if "=" not in pair:
            raise ArgumentError(f'--dtype takes COLUMN=TYPE, such as age=int, not "{pair}"')
    return {name: kind for name, _, kind in (pair.rpartition("=") for pair in pairs or ())} or None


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


def or_unnamed(version: str | None) -> str:
    from tablevault.store.names import UNNAMED

    return UNNAMED if version is None else version


def confirm(question: str) -> None:
    """Go on only if a person agrees."""
    if not sys.stdin.isatty():
        raise ArgumentError(f"{question} There is no terminal to ask in; pass --yes to agree.")
    typer.confirm(visible(question), abort=True, err=True)
