"""Turn a plain function into a command."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any

import typer

from tablevault.cli.failures import command_errors
from tablevault.cli.options import Session

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


@dataclass(frozen=True)
class Command:
    function: Callable[..., None]
    aliases: tuple[str, ...] = ()
    """Other names for the command, such as the name of the `TableVault` method that it calls."""

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").partition("\n")[0]


def expanded(function: Callable[..., None]) -> Callable[..., None]:
    """The function as Typer takes it: a parameter that is a dataclass becomes one option for each field."""
    own = inspect.signature(function).parameters.values()
    groups: dict[str, Any] = {each.name: each.annotation for each in own if is_dataclass(each.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [each for each in own if each.name not in groups]
    flat += [field for group in reversed(fields.values()) for field in group.values()]

    def run(context: typer.Context, **given: Any) -> None:
        names = list(given)
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in fields[name]})
            if isinstance(given[name], Session):
                given[name] = context.obj = given[name].over(context.obj or Session())
        with command_errors(names):
            function(**given)

    flat.insert(0, inspect.Parameter("context", _KEYWORD, annotation=typer.Context))
    run.__doc__ = function.__doc__
    run.__annotations__ = {each.name: each.annotation for each in flat}
    run.__signature__ = inspect.Signature([each.replace(kind=_KEYWORD) for each in flat])  # type: ignore[attr-defined]
    return run
