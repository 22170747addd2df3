"""Commands for corrections."""

from typing import Annotated

from typer import Argument, Option

from tablevault.cli.options import (
    AnyVersion,
    ColumnName,
    Json,
    JsonKey,
    Key,
    MaxCost,
    ProcessId,
    Session,
    Table,
    Version,
    parse_json,
    parse_key,
)
from tablevault.cli.output import say_done, say_result
from tablevault.cli.wiring import Command


def correct(
    session: Session,
    table: Table,
    key: Key,
    column: ColumnName,
    value: Annotated[
        str, Argument(metavar="VALUE", help="Converted to the column's type.", show_default=False)
    ],
    reason: Annotated[str, Option(metavar="TEXT", help="Why it is corrected.", show_default=False)] = "",
    json_key: JsonKey = False,
    json_value: Annotated[
        bool, Option("--json-value", help="VALUE is JSON, such as null or a list.")
    ] = False,
    version: AnyVersion = None,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """Set one cell, in a way that survives new prompts and code.

    Put -- before the arguments if one starts with a minus sign.
    """
    tv = session.open()
    done = tv.correct(
        table,
        parse_key(key, json_key),
        column,
        parse_json("VALUE", value) if json_value else value,
        reason=reason,
        version=version,
        process_id=process_id,
    )
    say_done(tv, done, f"Corrected {column} of {key} in {table}", as_json)


def withdraw_correction(
    session: Session,
    table: Table,
    key: Key,
    column: ColumnName,
    json_key: JsonKey = False,
    process_id: ProcessId = None,
    as_json: Json = False,
) -> None:
    """End a correction, and bring the computed value back."""
    tv = session.open()
    done = tv.withdraw_correction(table, parse_key(key, json_key), column, process_id=process_id)
    say_done(tv, done, f"Withdrew the correction of {column} of {key} in {table}", as_json)


def score(
    session: Session, table: Table, version: Version = "base", max_cost: MaxCost = None, as_json: Json = False
) -> None:
    """Measure how far a draft or version agrees with the corrections."""
    say_result(session.open().score(table, version, max_cost=max_cost), as_json)


COMMANDS = [Command(correct), Command(withdraw_correction), Command(score)]
