"""Commands on the vault as a whole: check it, tidy it, and share it through a remote."""

from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer
from typer import Argument, Option

from tablevault.cli.options import Commands, Json, JsonKey, Session, Table, Vault, Yes, confirm, parse_key
from tablevault.cli.output import FAILED, say, say_executed, say_json, say_result
from tablevault.errors import ArgumentError
from tablevault.values.wording import counted, visible


def verify(tv: Vault, as_json: Json = False) -> None:
    """Rehash every stored file, and check the log and the catalog.

    Exits with 1 if there is a problem.
    """
    problems = tv.verify()
    if as_json:
        say_json(problems)
    else:
        say("\n".join(problems) or "The vault is sound.")
    if problems:
        raise typer.Exit(FAILED)


def gc(
    tv: Vault,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be freed.")] = False,
    unused_calls: Annotated[
        bool, Option("--unused-calls", help="Also erase the recorded results that no instance uses.")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Free the files that nothing uses."""
    if unused_calls and not dry_run and not yes and (calls := tv.gc(True, unused_calls=True).calls):
        confirm(f"Erase the results of {counted(calls, 'call')}, which a later execution could have reused?")
    freed = tv.gc(dry_run, unused_calls=unused_calls)
    if as_json:
        say_json(asdict(freed))
    else:
        files = f"{counted(freed.files, 'file')} ({counted(freed.bytes, 'byte')})"
        say(f"{'Would free' if dry_run else 'Freed'} {files} and {counted(freed.calls, 'call')}")


def forget(
    tv: Vault,
    table: Table,
    keys: Annotated[list[str] | None, Argument(metavar="[KEY]...", help="The rows' keys.")] = None,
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
    forgetting = partial(tv.forget, table, parsed, where=where, reason=reason)
    if not dry_run and not yes:
        typer.echo(visible(str(forgetting(dry_run=True))), err=True)
        confirm("Erase this? It cannot be undone.")
    say_result(forgetting(dry_run=dry_run), as_json)


def rebuild_catalog(tv: Vault) -> None:
    """Rebuild the catalog from the readable files."""
    tv.rebuild_catalog()
    say("Rebuilt the catalog")


def schema() -> None:
    """Print the JSON Schema of builder files, for editors."""
    from tablevault.builders.registry import builder_schema

    say_json(builder_schema())


COMMANDS: Commands = [verify, gc, forget, rebuild_catalog, schema]


_PLACE = "A folder, or an s3://, gs:// or az:// URL"

RemoteOrDefault = Annotated[
    str | None,
    Argument(metavar="[REMOTE]", help=f"{_PLACE}; by default the first one used."),
]
Tables = Annotated[
    list[str] | None,
    Option("--table", metavar="NAME", help="Only this table and what it rests on. Repeat it for more."),
]


def push(
    tv: Vault,
    remote: RemoteOrDefault = None,
    tables: Tables = None,
    reclaim: Annotated[
        bool, Option("--reclaim", help="Also free the space there that nothing needs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Send a remote what it lacks, after pulling what it has."""
    say_executed(tv, tv.push(remote, tables=tables or None, reclaim=reclaim), as_json)


def pull(
    tv: Vault,
    remote: RemoteOrDefault = None,
    tables: Tables = None,
    only: Annotated[
        str | None, Option("--only", metavar="calls", help="Take just the recorded calls.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Take in what a remote, or another vault, has, and merge it."""
    say_executed(tv, tv.pull(remote, tables=tables or None, only=only), as_json)


def clone(
    session: Session,
    remote: Annotated[str, Argument(metavar="REMOTE", help=f"{_PLACE}.")],
    folder: Annotated[
        str | None, Argument(metavar="[FOLDER]", help="Where; by default as for --vault.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Create a vault, and pull a remote into it."""
    from tablevault.sharing.pull import check_source
    from tablevault.vault import TableVault

    chosen = Session(vault=folder).over(session)
    check_source(remote)
    if (tv := TableVault(chosen.path, chosen.author)).get_tables():
        raise ArgumentError(f"{tv.path} is a vault with tables already; pull into it, or name a new folder")
    say_executed(tv, tv.pull(remote), as_json)


SHARING_COMMANDS: Commands = [push, pull, clone]
