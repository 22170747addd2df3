"""The entry point: lists the commands, runs the chosen one, and prints its errors and warnings.

No module of this package imports the vault until a command needs it, so that `--help` is quick.
"""

import inspect
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tablevault.cli import correcting, drafting, everyday, history, processes, reading, serving, upkeep
from tablevault.cli.options import Session
from tablevault.cli.output import BLOCKED, FAILED, INTERRUPTED
from tablevault.errors import (
    BudgetError,
    KeyLengthError,
    LockError,
    TableVaultError,
    TableVaultWarning,
    advice_in,
    suggest,
)
from tablevault.values.wording import one_line, visible

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_SECTIONS = {
    "Everyday": everyday.COMMANDS,
    "Reading": reading.COMMANDS,
    "History": history.COMMANDS,
    "Corrections": correcting.COMMANDS,
    "Operations": processes.COMMANDS,
    "Tables and drafts": drafting.COMMANDS,
    "Sharing": upkeep.SHARING_COMMANDS,
    "Models": serving.MODEL_COMMANDS,
    "Upkeep": upkeep.COMMANDS,
    "Servers and the demo": serving.COMMANDS,
}
COMMANDS = {each.__name__.replace("_", "-"): each for section in _SECTIONS.values() for each in section}
_NAMES = {name: name for name in COMMANDS} | {
    "execute": "execute-instance",
    "write": "write-instance",
    "get-dataframe": "show",
    "iter-batches": "batches",
    "get-table-instances": "instances",
    "get-descriptions": "describe",
    "get-code-modules": "code",
    "get-artifact-folder": "artifacts",
    "get-file-tree": "tree",
    "get-active-processes": "ps",
    "get-process": "ps",
    **{f"get-{name}": name for name in ("tables", "builders", "marks", "verdicts", "costs", "log")},
    **{f"{name}-process": name for name in ("pause", "resume", "stop", "wait")},
}
"""The command for each name. The name of the `TableVault` method that a command calls works too."""


def _app(**settings: Any) -> typer.Typer:
    # Rich's help takes longer to load than all the rest, and would read brackets as markup.
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        **settings,
    )


def parser_of(name: str) -> Any:
    app = _app()
    app.command(name)(_expanded(COMMANDS[name]))
    return typer.main.get_command(app)


class _Commands(TyperGroup):
    """Builds the parser of just the command that is run, and lists the commands by section."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if (name := _NAMES.get(cmd_name.replace("_", "-"))) is None:
            return ctx.fail(f'there is no command "{cmd_name}".{suggest(cmd_name, _NAMES)}')
        return parser_of(name)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (name.ljust(width), (each.__doc__ or "").partition("\n")[0])
                        for name, each in COMMANDS.items()
                        if each in commands
                    ]
                )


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
    app.callback()(_expanded(_tablevault))
    return typer.main.get_command(app)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    with _unexpected_errors():
        if words[1:] in (["-h"], ["--help"]) and words[0] in COMMANDS:
            # Typer would first parse the program's own options, which takes longer than all the rest.
            parser_of(words[0]).main(args=words[1:], prog_name=f"tablevault {words[0]}")
        else:
            root_parser().main(args=words, prog_name="tablevault", windows_expand_args=False)


def _expanded(function: Callable[..., None]) -> Callable[..., None]:
    """A command's function as Typer takes it.

    A parameter that is a dataclass becomes one option for each field. The parameter `tv` becomes the
    options of a `Session`, and is given the vault that they name.
    """
    own = inspect.signature(function).parameters
    kinds = {name: Session if name == "tv" else each.annotation for name, each in own.items()}
    groups: dict[str, Any] = {name: kind for name, kind in kinds.items() if is_dataclass(kind)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [each for name, each in own.items() if name not in groups]
    flat += [field for group in reversed(fields.values()) for field in group.values()]

    def run(context: typer.Context, **given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in fields[name]})
            if group is Session:
                given[name] = context.obj = given[name].over(context.obj or Session())
        options = (each for each in context.command.params if each.param_type_name == "option")
        with _command_errors({str(each.name): each.opts[0] for each in options}):
            if "tv" in given:
                given["tv"] = given["tv"].open()
            function(**given)

    flat.insert(0, inspect.Parameter("context", _KEYWORD, annotation=typer.Context))
    run.__doc__ = function.__doc__
    run.__annotations__ = {each.name: each.annotation for each in flat}
    run.__signature__ = inspect.Signature([each.replace(kind=_KEYWORD) for each in flat])  # type: ignore[attr-defined]
    return run


def _print_error(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def _hint(problem: BaseException, flags: Mapping[str, str]) -> str:
    """The commands and flags for the methods and arguments that an error or a warning advises."""
    if isinstance(problem, BudgetError) and problem.process_id:
        return f"On the command line: tablevault resume {problem.process_id} --max-cost"
    advice = advice_in(problem)
    hints = [
        f"tablevault {_NAMES[method.replace('_', '-')]} {subject}".strip()
        for method, subject in advice.calls.items()
    ]
    hints += [flags[name] for name in advice.arguments if name in flags]
    if isinstance(problem, KeyLengthError) and "json_key" in flags:
        hints.append("--json-key, with KEY as a JSON list")
    return f"On the command line: {', '.join(hints)}" if hints else ""


@contextmanager
def _command_errors(flags: Mapping[str, str]) -> Iterator[None]:
    """Print one command's warnings and errors, and set its exit code. `flags` are by parameter name."""

    def show_warning(message: Any, *place: Any, **more: Any) -> None:
        text = " ".join(line.strip() for line in str(message).splitlines())
        _print_error(one_line(f"warning: {text} {_hint(message, flags)}".strip()))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", TableVaultWarning)
            warnings.showwarning = show_warning
            yield
        sys.stdout.flush()
    except TableVaultError as error:
        if os.environ.get("TABLEVAULT_DEBUG"):
            raise
        _print_error(f"error: {error}\n{_hint(error, flags)}".strip())
        raise typer.Exit(BLOCKED if isinstance(error, BudgetError | LockError) else FAILED) from None
    except KeyboardInterrupt:
        _print_error("Interrupted. Any finished calls are kept, and the same command continues from them.")
        raise typer.Exit(INTERRUPTED) from None


@contextmanager
def _unexpected_errors() -> Iterator[None]:
    """Print any other exception as a short message, so that the program never ends in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except Exception as error:
        if os.environ.get("TABLEVAULT_DEBUG"):
            raise
        if isinstance(error, OSError):
            _print_error(f"error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
        else:
            _print_error(
                f"error: unexpected {type(error).__name__}: {error}\nTABLEVAULT_DEBUG=1 shows where."
            )
        sys.exit(FAILED)
