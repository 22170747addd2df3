"""Commands for checking cells, and for choosing between versions."""

import sys
from functools import partial
from typing import Annotated

from typer import Argument, Option

from tablevault.cli.options import (
    AnyVersion,
    ColumnName,
    Commands,
    Json,
    JsonKey,
    Key,
    MaxCost,
    ProcessId,
    Sample,
    Seed,
    Table,
    TriedVersion,
    Vault,
    Yes,
    or_unnamed,
    parse_json,
    parse_key,
)
from tablevault.cli.options import confirm as ask
from tablevault.cli.output import say_done, say_result
from tablevault.errors import ArgumentError, DoubtfulValueError


def correct(
    tv: Vault,
    table: Table,
    key: Key,
    column: ColumnName,
    value: Annotated[str, Argument(metavar="VALUE", help="Converted to the column's type.")],
    reason: Annotated[str, Option(metavar="TEXT", help="Why it is corrected.", show_default=False)] = "",
    json_key: JsonKey = False,
    json_value: Annotated[
        bool, Option("--json-value", help="VALUE is JSON, such as null or a list.")
    ] = False,
    yes: Yes = False,
    version: AnyVersion = None,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Set one cell, in a way that survives new prompts and code.

    Put -- before the arguments if one starts with a minus sign.
    """
    cell = parse_json("VALUE", value) if json_value else value
    correcting = partial(
        tv.correct, table, parse_key(key, json_key), column, cell, reason=reason, version=version
    )
    try:
        # A script has nobody to ask, so it gets the warning and goes on.
        done = correcting(strict=not yes and sys.stdin.isatty(), process_id=process_id)
    except DoubtfulValueError as doubt:
        ask(f"{doubt} Set it anyway?")
        done = correcting()
    say_done(tv, done, f"Corrected {column} of {key} in {table}", as_json)


def withdraw_correction(
    tv: Vault,
    table: Table,
    key: Key,
    column: ColumnName,
    json_key: JsonKey = False,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """End a correction, and bring the computed value back."""
    done = tv.withdraw_correction(table, parse_key(key, json_key), column, process_id=process_id)
    say_done(tv, done, f"Withdrew the correction of {column} of {key} in {table}", as_json)


def confirm(
    tv: Vault,
    table: Table,
    column: ColumnName,
    keys: Annotated[list[str], Argument(metavar="KEY...", help="The rows' primary keys.")],
    reason: Annotated[str, Option(metavar="TEXT", help="How they were checked.", show_default=False)] = "",
    json_key: JsonKey = False,
    version: AnyVersion = None,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Record that cells are right as they are."""
    rows = [parse_key(key, json_key) for key in keys]
    done = tv.confirm(table, rows, column, reason=reason, version=version, process_id=process_id)
    say_done(tv, done, f"Checked {column} in {table}", as_json)


def score(
    tv: Vault,
    table: Table,
    version: TriedVersion = None,
    gold: Annotated[
        list[str] | None,
        Option(
            metavar="[COLUMN=]REFERENCE",
            help="Each row's right value, as <<bank.label[self.key]>>. Repeatable.",
        ),
    ] = None,
    sample: Sample = None,
    seed: Seed = 0,
    against: Annotated[str | None, Option(metavar="NAME", help="Compare with this version.")] = None,
    max_cost: MaxCost = None,
    as_json: Json = False,
) -> None:
    """Measure a draft or version against gold labels or the corrections."""
    result = tv.score(
        table,
        or_unnamed(version),
        gold=_gold(gold or []),
        sample=sample,
        seed=seed,
        against=against,
        max_cost=max_cost,
    )
    say_result(result, as_json)


def _gold(given: list[str]) -> str | dict[str, str] | None:
    if len(given) == 1 and given[0].startswith("<<"):
        return given[0]
    pairs = [each.partition("=") for each in given]
    if any(not equals or column.startswith("<<") for column, equals, _ in pairs):
        raise ArgumentError(
            "--gold takes a reference, as '<<bank.label[self.key]>>', or COLUMN=REFERENCE for each column"
        )
    return {column: reference for column, _, reference in pairs} or None


def promote(
    tv: Vault,
    table: Table,
    version: Annotated[str | None, Argument(metavar="[VERSION]", help="The version.")] = None,
    none: Annotated[bool, Option("--none", help="Go back to whichever was committed last.")] = False,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Make a version the one that readers and other tables get."""
    if (version is None) != none:
        raise ArgumentError("give either a VERSION or --none")
    done = tv.promote(table, version, process_id=process_id)
    line = f"{table} has no current version" if none else f"{version} is the current version of {table}"
    say_done(tv, done, line, as_json)


COMMANDS: Commands = [correct, confirm, withdraw_correction, score, promote]
