"""Commands that check and tidy a vault."""

from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer
from typer import Argument, Option

from tablevault.cli.failures import FAILED
from tablevault.cli.options import Json, JsonKey, Session, Table, Yes, confirm, parse_key
from tablevault.cli.output import say, say_json, say_result
from tablevault.cli.wiring import Command
from tablevault.values.wording import counted, visible


def verify(session: Session, as_json: Json = False) -> None:
    """Rehash every stored file, and check the log and the catalog.

    Exits with 1 if there is a problem.
    """
    problems = session.open().verify()
    if as_json:
        say_json(problems)
    else:
        say("\n".join(problems) or "The vault is sound.")
    if problems:
        raise typer.Exit(FAILED)


def gc(
    session: Session,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be freed.")] = False,
    unused_calls: Annotated[
        bool, Option("--unused-calls", help="Also erase the recorded results that no instance uses.")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Free the files that nothing uses."""
    tv = session.open()
    if unused_calls and not dry_run and not yes and (calls := tv.gc(True, unused_calls=True).calls):
        confirm(f"Erase the results of {counted(calls, 'call')}, which a later execution could have reused?")
    freed = tv.gc(dry_run, unused_calls=unused_calls)
    if as_json:
        say_json(asdict(freed))
    else:
        files = f"{counted(freed.files, 'file')} ({counted(freed.bytes, 'byte')})"
        say(f"{'Would free' if dry_run else 'Freed'} {files} and {counted(freed.calls, 'call')}")


def forget(
    session: Session,
    table: Table,
    keys: Annotated[
        list[str] | None, Argument(metavar="[KEY]...", help="The rows' keys.", show_default=False)
    ] = None,
    where: Annotated[
        str | None, Option(metavar="SQL", help="A condition that chooses the rows.", show_default=False)
    ] = None,
    reason: Annotated[str, Option(metavar="TEXT", help="Why, for the log.", show_default=False)] = "",
    json_key: JsonKey = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be erased.")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Erase rows, and all that was made from them, from every instance."""
    parsed = [parse_key(key, json_key) for key in keys] if keys else None
    forgetting = partial(session.open().forget, table, parsed, where=where, reason=reason)
    if not dry_run and not yes:
        typer.echo(visible(str(forgetting(dry_run=True))), err=True)
        confirm("Erase this? It cannot be undone.")
    say_result(forgetting(dry_run=dry_run), as_json)


def rebuild_catalog(session: Session) -> None:
    """Rebuild the catalog from the readable files."""
    session.open().rebuild_catalog()
    say("Rebuilt the catalog")


def schema() -> None:
    """Print the JSON Schema of builder files, for editors."""
    from tablevault.builders.registry import builder_schema

    say_json(builder_schema())


COMMANDS = [Command(verify), Command(gc), Command(forget), Command(rebuild_catalog), Command(schema)]
