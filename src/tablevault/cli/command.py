"""What a command is: a function, the parameters that it offers, and the vault that it works on."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from tablevault.cli.output import Output
from tablevault.cli.parameters import PARAMETERS
from tablevault.errors import ArgumentError, NotFoundError

if TYPE_CHECKING:
    from tablevault.vault import TableVault

Vault: TypeAlias = "TableVault"
"""The type of a command's parameter `tv`, named without importing the vault."""


@dataclass(frozen=True)
class Session:
    """The options that may come before or after the command's name."""

    vault: str | None = None
    author: str | None = None

    def overridden(self, **options: str | None) -> "Session":
        return replace(self, **{name: value for name, value in options.items() if value is not None})

    @property
    def path(self) -> str:
        if self.vault == "":
            raise ArgumentError("--vault needs a folder")
        from tablevault.store.layout import is_vault

        return self.vault or os.environ.get("TABLEVAULT_PATH") or ("." if is_vault(".") else "vault")

    @contextmanager
    def _naming_the_option(self) -> Iterator[None]:
        try:
            yield
        except NotFoundError as error:
            if self.vault:
                raise
            raise NotFoundError(f"{error}, and --vault or TABLEVAULT_PATH names another") from None

    def open(self, create: bool | None = False, **options: Any) -> "TableVault":
        from tablevault.vault import TableVault

        with self._naming_the_option():
            return TableVault(self.path, self.author, create=create, **options)

    def status(self) -> list[dict[str, Any]]:
        """The rows of `TableVault.status`, without loading all that the vault's other methods need."""
        from tablevault.reads.status import status_rows
        from tablevault.store import names, opening

        with self._naming_the_option():
            store = opening.open_store(self.path, names.checked_author(self.author), "", create=False)
        return store.reading(lambda: status_rows(store))

    @cached_property
    def tv(self) -> "TableVault":
        return self.open()


class Command:
    """A function whose docstring is its help. `offers` names entries of `PARAMETERS`, in the help's order.

    The function gets the parameters that it names. Its `**given` holds the others that have a value, so
    the library's own defaults apply to the rest. If it names `tv` or `session`, the command also offers
    --vault and --author, and the function gets the opened vault or the `Session`. `out` is the `Output`
    that --json and --full choose.
    """

    def __init__(self, function: Callable[..., None], offers: str) -> None:
        self.function = function
        self._named = inspect.signature(function).parameters
        if "tv" in self._named or "session" in self._named:
            offers += " vault author"
        self.parameters = {name.partition(".")[0]: PARAMETERS[name] for name in offers.split()}

    def run(self, session: Session, typed: dict[str, Any]) -> None:
        given: dict[str, Any] = {}
        if "session" in self._named:
            given["session"] = session
        if "tv" in self._named:
            given["tv"] = session.tv
        if "out" in self._named:
            as_json, full = typed.pop("as_json", False), typed.pop("full", False)
            given["out"] = Output(as_json, full, lambda process_id: session.tv.get_process(process_id))
        for name, value in typed.items():
            if value is not None:
                parse = self.parameters[name].parse
                given[name] = parse(value) if parse else value
            elif name in self._named:
                given[name] = None
        self.function(**given)


class Section:
    """The commands under one heading of the program's help, in the order of their definition."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.commands: dict[str, Command] = {}

    def command(self, offers: str = "") -> Callable[[Callable[..., None]], None]:
        def add(function: Callable[..., None]) -> None:
            self.commands[function.__name__.replace("_", "-")] = Command(function, offers)

        return add
