"""The entry point: lists the commands, and runs the chosen one.

No module of this package imports the vault until a command needs it, so that `--help` is quick.
"""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tablevault.cli import (
    checking,
    correcting,
    drafting,
    everyday,
    history,
    processes,
    reading,
    serving,
    sharing,
    upkeep,
)
from tablevault.cli.failures import unexpected_errors
from tablevault.cli.options import Session
from tablevault.cli.wiring import Command, expanded
from tablevault.errors import suggest

SECTIONS = {
    "Everyday": everyday.COMMANDS,
    "Reading": reading.COMMANDS,
    "History": history.COMMANDS,
    "Corrections": correcting.COMMANDS,
    "Operations": processes.COMMANDS,
    "Tables and drafts": drafting.COMMANDS,
    "Sharing": sharing.COMMANDS,
    "Models": checking.COMMANDS,
    "Upkeep": upkeep.COMMANDS,
    "Servers and the demo": serving.COMMANDS,
}
COMMANDS = {command.name: command for section in SECTIONS.values() for command in section}
_NAMES = {name: command for command in COMMANDS.values() for name in (command.name, *command.aliases)}


def _app(**settings: Any) -> typer.Typer:
    # Rich's help takes longer to load than all the rest, and would read brackets as markup.
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        **settings,
    )


def parser_of(command: Command) -> Any:
    app = _app()
    app.command(command.name)(expanded(command.function))
    return typer.main.get_command(app)


class _Commands(TyperGroup):
    """Builds the parser of just the command that is run, and lists the commands by section."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if (command := _NAMES.get(cmd_name.replace("_", "-"))) is None:
            return ctx.fail(f'there is no command "{cmd_name}".{suggest(cmd_name, _NAMES)}')
        return parser_of(command)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(each.name.ljust(width), each.summary) for each in commands])


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"tablevault {version('tablevault-engine')}")
        raise typer.Exit


def _tablevault(
    session: Session,
    version: Annotated[
        bool, typer.Option("--version", help="Print the release.", is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    """Versioned, auditable tables for datasets made with language models.

    Start with `tablevault demo`, or with `tablevault init` and `tablevault ingest`. Each command has
    its own --help.
    """


def root_parser() -> Any:
    app = _app(cls=_Commands, no_args_is_help=True)
    app.callback()(expanded(_tablevault))
    return typer.main.get_command(app)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    with unexpected_errors():
        if words[1:] in (["-h"], ["--help"]) and words[0] in COMMANDS:
            # Typer would first parse the program's own options, which takes longer than all the rest.
            parser_of(COMMANDS[words[0]]).main(args=words[1:], prog_name=f"tablevault {words[0]}")
        else:
            root_parser().main(args=words, prog_name="tablevault", windows_expand_args=False)
