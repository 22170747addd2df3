"""The builder types that call a Python function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn, Self

from pydantic import Field, field_validator

from tablevault.builders.code import BuilderCode, find_built_in, find_code, signature_of
from tablevault.builders.context import CallError
from tablevault.builders.references import syntax
from tablevault.builders.references.syntax import parse_value
from tablevault.builders.spec import BuilderSpec, Count, ReturnType, Setup
from tablevault.errors import FieldError, suggest

_BUILT_IN_BATCH = 4096
"""Enough rows that preparing the other arguments once for each batch is a small part of the work."""


class ColumnBuilder(BuilderSpec):
    """Makes columns with a Python function."""

    input_fields: ClassVar[tuple[str, ...]] = ("arguments",)
    neutral_fields: ClassVar[tuple[str, ...]] = (
        *("python_function", "code_module", "is_custom"),  # the code counts, and not its name
        "return_type",  # the engine counts the type that it works out
        *("batch_size", "cells", "texts"),
    )

    python_function: str
    """The function's name."""
    code_module: str
    """The vault module, or built-in module, that defines it."""
    is_custom: bool | None = None
    """With false, a built-in function is preferred to a vault module's of the same name."""
    arguments: dict[str, Any] = {}
    """The function's keyword arguments."""
    cells: list[str] = []
    """The parameters that get this row's cell of their name. Default: those with no argument or default."""
    texts: list[str] = []
    """The arguments in whose text `{name}` is this row's cell."""
    resources: dict[str, str] = {}
    """The version of each argument that is a live object, given to `build` with `resource`."""
    return_type: ReturnType | None = None
    """What one call makes. Default: row-wise if an argument depends on the row, else dataframe."""
    batch_size: Count = Field(32, ge=1)
    """Rows in one call, with return_type: batch."""

    @field_validator("code_module")
    @classmethod
    def _without_suffix(cls, name: str) -> str:
        return name.removesuffix(".py")

    def inputs(self) -> dict[tuple[str, ...], Any]:
        return {("arguments", name): value for name, value in self.arguments.items()}

    def code(self, modules: Mapping[str, str]) -> BuilderCode:
        return find_code(modules, self.code_module, self.python_function, self.is_custom)

    def with_built_in_defaults(self, modules: Mapping[str, str]) -> Self:
        """This builder with batch calls, if its function is a built-in that asks for them."""
        found = find_built_in(modules, self.code_module, self.python_function, self.is_custom)
        if found is None or found.batched is None or self.return_type not in (None, "batch"):
            return self
        varying = [name for name, value in self.arguments.items() if syntax.varies(parse_value(value))]
        if varying != [found.batched]:
            return self
        size = self.batch_size if "batch_size" in self.model_fields_set else _BUILT_IN_BATCH
        return self.model_copy(update={"return_type": "batch", "batch_size": size})

    def call_type(self, inputs_vary: bool) -> ReturnType:
        return self.return_type or ("row-wise" if inputs_vary else "dataframe")

    def rows_per_call(self) -> int:
        return self.batch_size

    def make_call(self, setup: Setup) -> Callable[..., Any]:
        if found := find_built_in(setup.modules, self.code_module, self.python_function, self.is_custom):
            function = found.load(setup.working_directory)
        else:
            function = setup.loader.function(self.code_module, self.python_function)
        return self._with_resources(self._fitted(function, setup.row_columns), setup.resources)

    def uses_executor(self) -> bool:
        return not self.resources  # a live object stays in its own process

    def _with_resources(self, function: Callable[..., Any], live: Mapping[str, Any]) -> Callable[..., Any]:
        if not (missing := [name for name in self.resources if name not in live]):
            return partial(function, **live) if self.resources else function

        def refuse(**arguments: Any) -> NoReturn:
            message = f'its call needs the resource "{missing[0]}" ({self.resources[missing[0]]})'
            way_out = "Call build again, with resource(...) for that argument"
            raise CallError(f"{message}, which is not stored in the vault. {way_out}", "fail_run")

        return refuse

    def _fitted(self, function: Callable[..., Any], columns: Sequence[str]) -> Callable[..., Any]:
        """Check the arguments against the signature. Give a function that takes them all by name."""
        try:
            signature = signature_of(function, follow_wrapped=False)
            passes_on = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
            inner = signature_of(function) if passes_on else signature
        except (TypeError, ValueError):  # some functions written in C have none
            return function
        given = [*self.arguments, *self.resources]
        parameters = inner.parameters.values()
        named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        shown = f"{self.python_function}({', '.join(named)})"
        unknown = [name for name in given if name not in named]
        if unknown and not any(each.kind is each.VAR_KEYWORD for each in parameters):
            hint = suggest(unknown[0], named)
            raise FieldError(f'{shown} takes no argument "{unknown[0]}".{hint}', "arguments", unknown[0])
        required = (each.name for each in parameters if each.default is each.empty)
        missing = [name for name in required if name in named and name not in given]
        if missing and inner is signature:  # otherwise a decorator may supply them
            hint = suggest(missing[0], columns)
            way_out = "add it to arguments, or name it for a column of this row"
            raise FieldError(f'{shown} needs the argument "{missing[0]}"; {way_out}.{hint}', "arguments")
        leading = [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_ONLY]
        if not leading:
            return function
        return lambda **named: function(*[named.pop(name, default) for name, default in leading], **named)


class IndexBuilder(ColumnBuilder):
    """Makes the rows, and their first columns, with a Python function."""
