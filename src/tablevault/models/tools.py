"""Offer Python functions to a model as tools, and run those that it calls as steps."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model

from tablevault.builders.attempt import fault_of
from tablevault.builders.context import CallError
from tablevault.builders.functions.validating import problems_of
from tablevault.builders.loop import Loop
from tablevault.builders.steps import function_step, name_of_function
from tablevault.models.spec import sendable
from tablevault.values.plain import plain
from tablevault.values.text import as_json, shorten

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises `ValueError` for a function whose signature gives no schema."""
        self.function, self.name = function, name_of_function(function)
        if not callable(function) or not _NAME.fullmatch(self.name):
            raise ValueError(
                f"a tool is a function with a name of plain letters, and not {shorten(function)}"
            )
        try:
            parameters = list(inspect.signature(function, eval_str=True).parameters.values())
            if unnamed := [
                e.name for e in parameters if e.kind not in (e.POSITIONAL_OR_KEYWORD, e.KEYWORD_ONLY)
            ]:
                raise TypeError(f'a model gives each argument by its own name, and "{unnamed[0]}" has none')
            # What a partial has bound is not the model's to choose.
            self._names = [
                each.name for each in parameters if each.name not in getattr(function, "keywords", ())
            ]
            fields = (_field(each) for each in parameters if each.name in self._names)
            named: Any = {f"field{at}": field for at, field in enumerate(fields)}
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **named)
            schema = self._arguments.model_json_schema()
        except (TypeError, ValueError, NameError, PydanticUserError) as error:
            why = str(error).partition("\n")[0]
            raise ValueError(f"the tool {self.name} has no usable signature: {why}") from None
        described = inspect.getdoc(function.func if isinstance(function, partial) else function) or self.name
        self.definition = {"name": self.name, "description": described, "parameters": schema}

    def run(self, text: str) -> tuple[str, bool]:
        """The result of a call with these arguments as the model is shown it, and whether it is an error."""
        try:
            given = self._arguments.model_validate_json(text or "{}")
        except ValidationError as error:
            return f"Error: the arguments do not fit: {problems_of(error)}", True
        values = {
            name: value
            for name, (field, value) in zip(self._names, given, strict=True)
            if field in given.model_fields_set
        }

        def work() -> dict[str, Any]:
            try:
                with closing(Loop()) as loop:
                    return {"result": plain(loop.awaited(self.function(**values)))}
            except Exception as error:
                if isinstance(error, CallError) and error.then in ("fail_run", "pause"):
                    raise
                return {"error": fault_of(error).message}

        outcome = function_step(self.function, work, json.loads(text or "{}"))
        if "error" in outcome:
            return f"Error: {outcome['error']}", True
        result = outcome["result"]
        return sendable(
            result if isinstance(result, str) else json.dumps(as_json(result), ensure_ascii=False)
        ), False


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """Under an alias, since Pydantic keeps some names for itself."""
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[kind, Field(alias=parameter.name)], default


def tools_by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in map(Tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise ValueError(f'two tools have the name "{tool.name}"')
    return tools
