"""Commands that share a vault through a remote."""

from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from tablevault.cli.options import Json, Session
from tablevault.cli.output import say_executed
from tablevault.cli.wiring import Command
from tablevault.errors import ArgumentError

_PLACE = "A folder, or an s3://, gs:// or az:// URL"

RemoteOrDefault = Annotated[
    str | None,
    Argument(metavar="[REMOTE]", help=f"{_PLACE}; by default the first one used.", show_default=False),
]
Tables = Annotated[
    list[str] | None,
    Option("--table", metavar="NAME", help="Only this table and what it rests on. Repeat it for more."),
]


def push(
    session: Session,
    remote: RemoteOrDefault = None,
    tables: Tables = None,
    reclaim: Annotated[
        bool, Option("--reclaim", help="Also free the space there that nothing needs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Send a remote what it lacks, after pulling what it has."""
    tv = session.open()
    say_executed(tv, tv.push(remote, tables=tables or None, reclaim=reclaim), as_json)


def pull(
    session: Session,
    remote: RemoteOrDefault = None,
    tables: Tables = None,
    only: Annotated[
        str | None, Option("--only", metavar="calls", help="Take just the recorded calls.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Take in what a remote, or another vault, has, and merge it."""
    tv = session.open()
    say_executed(tv, tv.pull(remote, tables=tables or None, only=only), as_json)


def clone(
    session: Session,
    remote: Annotated[str, Argument(metavar="REMOTE", help=f"{_PLACE}.")],
    folder: Annotated[
        str | None, Argument(metavar="[FOLDER]", help="Where; by default as for --vault.", show_default=False)
    ] = None,
    as_json: Json = False,
) -> None:
    """Create a vault, and pull a remote into it."""
    from tablevault.sharing.pull import check_source
    from tablevault.vault import TableVault

    chosen = session if folder is None else replace(session, vault=folder)
    check_source(remote)
    if (tv := TableVault(chosen.path, chosen.author)).get_tables():
        raise ArgumentError(f"{tv.path} is a vault with tables already; pull into it, or name a new folder")
    say_executed(tv, tv.pull(remote), as_json)


COMMANDS = [Command(push), Command(pull), Command(clone)]
