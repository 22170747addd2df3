"""What users' programs may depend on. `public.txt` only ever gains lines.

`python tests/release/test_public_names.py` prints today's lines.
"""

import dataclasses
import inspect
import re
import tempfile
from pathlib import Path

import tablevault
from tablevault import plugins
from tablevault.builders.functions.registry import BUILT_INS
from tablevault.builders.registry import builder_type
from tablevault.builders.spec import CascadeOptions
from tablevault.cli.main import COMMANDS, parser_of, root_parser
from tablevault.engine.plan import BuilderPlan
from tablevault.formats.tables.options import ReadOptions
from tablevault.mcp.reading import Reading
from tablevault.mcp.writing import Writing
from tablevault.reads.explain.explanation import Audit, Prediction, TrainingCalls
from tablevault.reads.metadata import TYPES
from tablevault.web.app import ROUTES
from tablevault.writes.build.recipes import Recipe
from tablevault.writes.forget.report import TableLoss


def signature(name, function):
    """One line for each argument, so that adding one changes no line."""
    yield name
    given = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    for place, each in enumerate(given):
        kind = each.kind.name.lower()
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}: {each.name}{default} ({f'{kind} {place}' if kind.startswith('positional') else kind})"


def members(kind):
    yield f"class {kind.__name__}"
    if issubclass(kind, BaseException):
        yield from (f"{kind.__name__} is a {base.__name__}" for base in kind.__bases__)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield f"{kind.__name__}.{field.name}"
    for name, value in vars(kind).items():
        is_constructor = name == "__init__" and kind in (tablevault.TableVault, plugins.CallError)
        if inspect.isfunction(value) and (is_constructor or not name.startswith("_")):
            yield from signature(f"{kind.__name__}.{name}", value)
        elif isinstance(value, property) and not name.startswith("_"):
            yield f"{kind.__name__}.{name}"


def flags(name, parser):
    yield name
    arguments = [each for each in parser.params if each.param_type_name == "argument"]
    yield from (f"{name}: argument {place} {each.name}" for place, each in enumerate(arguments))
    for each in parser.params:
        if each not in arguments:
            yield from (f"{name}: {flag}" for flag in [*each.opts, *each.secondary_opts])


def public_lines():
    for module in (tablevault, plugins):
        for name in module.__all__:
            value = getattr(module, name)
            yield from members(value) if inspect.isclass(value) else signature(name, value)
    yield from signature("Recipe.options", Recipe.options)
    yield from (f"ingest option {field.name}" for field in dataclasses.fields(ReadOptions))
    for name in (
        "IndexBuilder",
        "ColumnBuilder",
        "LLMBuilder",
        "EmbeddingBuilder",
        "SQLBuilder",
        "CopyBuilder",
    ):
        yield from (
            f"{name} field {info.alias or field}" for field, info in builder_type(name).model_fields.items()
        )
    yield from (f"LLMBuilder field cascade.{field}" for field in CascadeOptions.model_fields)
    for kind in (BuilderPlan, Prediction, TrainingCalls, Audit, TableLoss):  # these are parts of results
        yield from members(kind)
    for module, functions in BUILT_INS.items():
        for name, function in functions.items():
            yield from signature(f"built-in {module}.{name}", function.load("."))
    yield from flags("tablevault", root_parser())
    for command in COMMANDS.values():
        yield from flags(f"tablevault {command.name}", parser_of(command))
        yield from (f"tablevault {alias}" for alias in command.aliases)
    yield from (f"route {method} {path}" for method, path, _ in ROUTES)
    for tools in (Reading, Writing):
        for name, method in vars(tools).items():
            if not name.startswith("_"):
                yield from signature(f"MCP tool {name}", method)
    with tempfile.TemporaryDirectory() as folder:
        tv = tablevault.TableVault(folder, "nobody")
        for name in TYPES:
            yield from (f"{name} column {column}" for column in tv.get_dataframe(name))
        yield from (f"status column {column}" for column in tv.status())


def test_public_names_are_as_they_were_released():
    pinned, today = set(Path(__file__).with_name("public.txt").read_text().splitlines()), set(public_lines())
    now_optional = {re.sub(r" = .* \(", " (", line) for line in today}
    assert sorted(pinned - today - now_optional) == [], "these were released, so they must keep working"
    assert sorted(today - pinned) == [], "these are new: add them to public.txt"


if __name__ == "__main__":
    print("\n".join(public_lines()))
