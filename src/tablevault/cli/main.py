"""The entry point: lists the commands, runs the chosen one, and prints its errors and warnings.

No module of this package imports the vault until a command needs it, so that `--help` is quick.
"""

import atexit
import errno
import gc
import inspect
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import typer
from typer.core import TyperGroup

from tablevault import errors
from tablevault.cli.command import Command, Session
from tablevault.cli.editing import CORRECTIONS, DRAFTS
from tablevault.cli.everyday import EVERYDAY
from tablevault.cli.output import BLOCKED, FAILED, INTERRUPTED, say_error
from tablevault.cli.reading import HISTORY, READING
from tablevault.cli.upkeep import MODELS, OPERATIONS, SERVERS, SHARING, UPKEEP
from tablevault.values.wording import one_line

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_SECTIONS = [EVERYDAY, READING, HISTORY, CORRECTIONS, OPERATIONS, DRAFTS, SHARING, MODELS, UPKEEP, SERVERS]
COMMANDS = {name: each for section in _SECTIONS for name, each in section.commands.items()}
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
    **{f"get-{name}": name for name in ("tables", "builders", "marks", "verdicts", "checks", "costs", "log")},
    **{f"{name}-process": name for name in ("pause", "resume", "stop", "wait")},
}
"""The command for each name. The name of the `TableVault` method that a command calls works too."""


# Rich's help takes longer to load than all the rest, and would read brackets as markup.
_app = partial(
    typer.Typer,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def parser_of(name: str) -> Any:
    app = _app()
    app.command(name)(_for_typer(COMMANDS[name]))
    return typer.main.get_command(app)


class _Commands(TyperGroup):
    """Builds the parser of just the command that is run, and lists the commands by section."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if (name := _NAMES.get(cmd_name.replace("_", "-"))) is None:
            return ctx.fail(f'there is no command "{cmd_name}".{errors.suggest(cmd_name, _NAMES)}')
        return parser_of(name)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for section in _SECTIONS:
            helps = {name: each.function.__doc__ or "" for name, each in section.commands.items()}
            rows = [(name.ljust(width), text.partition("\n")[0]) for name, text in helps.items()]
            with formatter.section(section.title):
                formatter.write_dl(rows)


def _tablevault(session: Session, release: bool) -> None:
    """Versioned, auditable tables for datasets made with language models.

    Start with `tablevault demo`, or with `tablevault init` and `tablevault ingest`. Each command has
    its own --help.
    """


def root_parser() -> Any:
    app = _app(cls=_Commands, no_args_is_help=True)
    app.callback()(_for_typer(Command(_tablevault, "release")))
    return typer.main.get_command(app)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with its code. Even an unexpected error is a short message."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if arguments is None:  # searching the modules for garbage, at import and at exit, slows a short command
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if words[1:] in (["-h"], ["--help"]) and words[0] in COMMANDS:
            # Typer would first parse the program's own options, which takes longer than all the rest.
            parser_of(words[0]).main(args=words[1:], prog_name=f"tablevault {words[0]}")
        else:
            root_parser().main(args=words, prog_name="tablevault", windows_expand_args=False)
    except Exception as error:
        if os.environ.get("TABLEVAULT_DEBUG"):
            raise
        if isinstance(error, OSError):
            text = f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}"
        else:
            text = f"unexpected {type(error).__name__}: {error}\nTABLEVAULT_DEBUG=1 shows where."
        say_error(f"error: {text}")
        sys.exit(FAILED)


def _for_typer(command: Command) -> Callable[..., None]:
    """A function that runs the command, with a signature from which Typer builds the command's parser."""

    def run(ctx: typer.Context, vault: str | None = None, author: str | None = None, **typed: Any) -> None:
        ctx.obj = (ctx.obj or Session()).overridden(vault=vault, author=author)
        options = (each for each in ctx.command.params if each.param_type_name == "option")
        with _command_errors({str(each.name): each.opts[0] for each in options}):
            command.run(ctx.obj, typed)

    parameters = [inspect.Parameter("ctx", _KEYWORD, annotation=typer.Context)]
    for name, each in command.parameters.items():
        parameters.append(inspect.Parameter(name, _KEYWORD, default=each.info, annotation=each.kind))
    run.__doc__ = command.function.__doc__
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _hint(problem: BaseException, flags: Mapping[str, str]) -> str:
    """The commands and flags for the methods and arguments that an error or a warning advises."""
    if isinstance(problem, errors.BudgetError) and problem.process_id:
        return f"On the command line: tablevault resume {problem.process_id} --max-cost"
    advice = errors.advice_in(problem)
    calls = [(method.replace("_", "-"), subject) for method, subject in advice.calls.items()]
    hints = [f"tablevault {_NAMES[name]} {subject}".strip() for name, subject in calls]
    hints += [flags[name] for name in advice.arguments if name in flags]
    if isinstance(problem, errors.KeyLengthError) and "json_key" in flags:
        hints.append("--json-key, with KEY as a JSON list")
    return f"On the command line: {', '.join(hints)}" if hints else ""


@contextmanager
def _command_errors(flags: Mapping[str, str]) -> Iterator[None]:
    """Print one command's warnings and errors, and set its exit code. `flags` are by parameter name."""

    def show_warning(message: Any, *place: Any, **more: Any) -> None:
        text = " ".join(line.strip() for line in str(message).splitlines())
        say_error(one_line(f"warning: {text} {_hint(message, flags)}".strip()))

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", errors.TableVaultWarning)
            warnings.showwarning = show_warning
            yield
        sys.stdout.flush()
    except errors.TableVaultError as error:
        if os.environ.get("TABLEVAULT_DEBUG"):
            raise
        say_error(f"error: {error}\n{_hint(error, flags)}".strip())
        is_blocked = isinstance(error, errors.BudgetError | errors.LockError)
        raise typer.Exit(BLOCKED if is_blocked else FAILED) from None
    except OSError as error:
        if os.name == "nt" and error.errno == errno.EINVAL and not error.filename:  # a pipe's reader has left
            raise BrokenPipeError(errno.EPIPE, error.strerror) from None
        raise
    except KeyboardInterrupt:
        say_error("Interrupted. Any finished calls are kept, and the same command continues from them.")
        raise typer.Exit(INTERRUPTED) from None
