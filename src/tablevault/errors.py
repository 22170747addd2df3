"""The errors that TableVault raises, and the phrases that their messages share.

A message names the thing, the cause and the way out.
"""

import inspect
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Self, TypeVar

_MOST_LISTED, _FEW_LISTED = 60, 8
_PACKAGE = os.path.dirname(__file__) + os.sep
_GO_BETWEENS = ("contextlib", "functools")


E = TypeVar("E", bound=BaseException)


@dataclass(frozen=True)
class Advice:
    """What a message tells its reader to use. The command line names its own flags and commands for it."""

    arguments: tuple[str, ...] = ()
    """The names of keyword arguments."""
    calls: dict[str, str] = field(default_factory=dict)
    """The names of `TableVault` methods, each with the table or operation to call it on, or "" for none."""


def advising(error: E, /, *arguments: str, **calls: str) -> E:
    """Record the `Advice` that an error's or a warning's message gives, and return the error."""
    vars(error)["advice"] = Advice(arguments, calls)
    return error


def advice_in(error: BaseException | None) -> Advice:
    """An error's advice, or else that of the error which it was raised from."""
    seen = []
    while error is not None and error not in seen:
        if isinstance(advice := vars(error).get("advice"), Advice):
            return advice
        seen.append(error)
        error = error.__cause__ or error.__context__
    return Advice()


class TableVaultError(Exception):
    """Base of every error that TableVault raises."""

    without_place: str | None = None
    """Where the message starts with a place in a builder file: the rest of it."""

    @classmethod
    def at(cls, place: str, message: str | Exception, *, row: str | None = None) -> Self:
        """An error at a place in a builder file, and perhaps in one row.

        A `message` that is itself an error passes on its advice.
        """
        rest = str(message) if row is None else f"row {row}: {message}"
        error = cls(f"{place}{':' if row is None else ','} {rest}")
        error.without_place = rest
        if isinstance(message, Exception):
            vars(error)["advice"] = advice_in(message)
        return error

    def advising(self, *arguments: str, **calls: str) -> Self:
        """The function `advising`, as a method to end a `raise` with."""
        return advising(self, *arguments, **calls)


class ArgumentError(TableVaultError):
    """An argument, or a file that it names, cannot be used."""


class KeyLengthError(ArgumentError):
    """A row's key has too few or too many values."""


class DoubtfulValueError(ArgumentError):
    """A strict correction's value is outside its builder's `choices` or `schema`, or looks like a slip."""


class NotFoundError(TableVaultError):
    """No such vault, table, instance, draft, builder, module, row, column or operation."""


class BuilderError(TableVaultError):
    """A builder file, or the code that it names, is wrong."""


class TableReferenceError(TableVaultError):
    """A `<<...>>` reference cannot be parsed or resolved."""


class ExecutionError(TableVaultError):
    """A call failed, or its result does not fit. The function's own exception is the cause."""


class CheckError(TableVaultError):
    """A table's check failed, so its readers keep the instance that they had."""


class ArtifactError(TableVaultError):
    """An artifact is missing, damaged, or outside its folder."""


class LockError(TableVaultError):
    """Another unfinished operation holds what this one needs."""


class ConflictError(TableVaultError):
    """A cell has changed since the instance that a verdict on it names as `seen`."""

    instance_id: str = ""
    """An instance that shows the change. Give it as `seen` to overrule that."""


class ProcessError(TableVaultError):
    """An operation is not in a state that allows the request."""


class BudgetError(TableVaultError):
    """`max_cost` was reached, or cannot be enforced."""

    process_id: str | None = None
    """The operation that the cap paused, if it can be resumed under a higher one."""


class FormatError(TableVaultError):
    """The folder is not a vault that this release can open, or a stored file is damaged."""


class StorageError(TableVaultError):
    """The file system refused a write: it is full or read-only, for example."""


class TableVaultWarning(UserWarning):
    """Something that did not stop the work, but that its author should know."""


def warn(message: str, *arguments: str) -> None:
    """Give a `TableVaultWarning` at the line that called the package, however deep in it this is.

    `arguments` are the keyword arguments that the message advises.
    """
    frame, level = inspect.currentframe(), 1
    while frame and (
        frame.f_code.co_filename.startswith(_PACKAGE) or frame.f_globals.get("__name__") in _GO_BETWEENS
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(advising(TableVaultWarning(message), *arguments), stacklevel=level)


def nearest(name: object, known: Iterable[str]) -> str | None:
    """The known name that `name` may be a misspelling of."""
    folded = {candidate.casefold(): candidate for candidate in known}
    near = get_close_matches(str(name).casefold(), folded, n=1)
    return folded[near[0]] if near else None


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence to append to a message: the nearest known name, else the list of them."""
    names = list(known)
    if (near := nearest(name, names)) is not None:
        return f' Did you mean "{near}"?'
    if not names:
        return ""
    if len(names) <= _MOST_LISTED:
        return f" Known: {', '.join(names)}."
    ranked = get_close_matches(str(name), names, n=_FEW_LISTED, cutoff=0)
    return f" The nearest of {len(names):,}: {', '.join(ranked)}."


class FieldError(ValueError):
    """Raise this from a spec's methods to have the message point at a field's line."""

    __module__ = "tablevault.builders.spec"  # the path by which stored modules import it

    def __init__(self, message: str, *place: str) -> None:
        super().__init__(message)
        self.place = place


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
