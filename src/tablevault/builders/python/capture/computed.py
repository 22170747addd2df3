"""Takes by value what class bodies, defaults and decorator lines compute when their module is imported.

A fingerprint is of text, so `prompt = Path("prompt.txt").read_text()` must become the prompt itself.
An expression whose text settles its value, such as `re.compile("a")`, stays as it was written.
"""

import ast
import copy
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import PurePath
from types import ModuleType
from typing import Any

from tablevault.builders.python.capture import layout, sources
from tablevault.builders.python.loader import ModuleLoader
from tablevault.builders.python.syntax import NodePlace, is_assigned, last_name, walk
from tablevault.errors import BuilderError

# What these give depends on their arguments alone, but for the names in `_READS`.
_SETTLED_PACKAGES = frozenset({
    "abc", "annotated_types", "attr", "attrs", "builtins", "collections", "contextlib", "copy", "dataclasses",
    "datetime", "decimal", "enum", "fractions", "functools", "itertools", "json", "logging", "math",
    "operator", "pydantic", "re", "string", "textwrap", "types", "typing", "typing_extensions", "zoneinfo",
})  # fmt: skip
_SETTLED_PATH_FUNCTIONS = (os.path.join, os.path.dirname, os.path.basename, os.path.splitext)
# The usual names of what reads from outside the program. They decide the copy's text, so call keys too.
_READS = re.compile(
    r"open|input|read|readlines?|read_\w+|load|from_file|environ|getenv|argv|parse_args|today|now|utcnow"
    r"|[ir]?glob|iterdir|listdir|scandir|urlopen|check_output"
)
_VALUES = (
    *(ast.Call, ast.Attribute, ast.Subscript, ast.JoinedStr, ast.BinOp, ast.BoolOp, ast.UnaryOp),
    *(ast.Compare, ast.IfExp, ast.ListComp, ast.SetComp, ast.DictComp),
)
_UNWRITABLE = object()


class _TrialImport:
    """Imports a copy once, and notes the values that the chosen expressions in its definitions take.

    If the import fails, the values so far are kept, and a later import raises.
    """

    def __init__(self, items: Sequence[layout.ModuleItem], postponed: bool, *, deferred_reads: bool) -> None:
        self.trees = {item: ast.parse(item.text) for item in items if item.kind == "definition"}
        self.places = {item: walk(tree) for item, tree in self.trees.items()}
        self.values: dict[ast.AST, Any] = {}
        self.snapshots: dict[ast.AST, object] = {}
        """Each value before any later statement changed it, if it was computed once and can be written."""
        places = [place for places in self.places.values() for place in places]
        wanted = (at for at in places if not at.scope.deferred or (deferred_reads and _is_read(at.node)))
        chosen = [place.node for place in wanted if _can_watch(place)]
        nodes = (place.node for place in places)
        calls_names = any(getattr(node, field, 0) for node in nodes for field in ("decorator_list", "bases"))
        if not any(calls_names or not isinstance(node, ast.Name) for node in chosen):
            return
        numbers = {node: number for number, node in enumerate(chosen)}
        watched = [layout.ModuleItem("__seen__", "from _relay import __seen__", "import")]
        texts = {item: ast.unparse(_wrap(tree, numbers)) for item, tree in self.trees.items()}
        watched += [item.but(text=texts.get(item, item.text)) for item in items]

        def seen(number: int, value: object) -> object:
            node = chosen[number]
            is_first = node not in self.values and isinstance(node, _VALUES)
            self.snapshots[node] = _snapshot(value) if is_first else _UNWRITABLE
            self.values[node] = value
            return value

        modules = {"_relay": "", "_captured": layout.write_module(watched, postponed)}
        with closing(ModuleLoader(modules)) as loader, suppress(BuilderError):
            vars(loader.module("_relay"))["__seen__"] = seen
            for value in list(vars(loader.module("_captured")).values()):
                for each in (value, *sources.methods_of(value)) if sources.is_own_class(value) else (value,):
                    sources.annotations_of(each)  # Python 3.14 evaluates them only when asked.

    def is_unsettled(self, node: ast.AST) -> bool:
        """Whether the node itself, leaving its parts aside, may give another value on another import."""
        if isinstance(node, ast.Call):
            given = [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
            return any(callable(value := self.values.get(part)) and not _is_settled(value) for part in given)
        return self.values.get(node) is os.environ or self.values.get(node) is sys.argv

    def is_given_a_file(self, node: ast.AST) -> bool:
        if not (isinstance(node, ast.Call) and self.is_unsettled(node)):
            return False
        values = map(self.value_of, [*node.args, *(keyword.value for keyword in node.keywords)])
        return any(isinstance(value, str | PurePath) and os.path.isfile(value) for value in values)

    def touches_secret(self, node: ast.AST) -> bool:
        for part in ast.walk(node):
            if not isinstance(text := self.value_of(part), str):
                continue
            # A variable that is unset now may be set where the copy runs.
            is_variable = isinstance(part, ast.Constant) and re.fullmatch(r"[A-Z\d_]+", text)
            if layout.secret_in(text) or (is_variable and layout.is_secret_name(text)):
                return True
        return False

    def value_of(self, node: ast.AST) -> object:
        return node.value if isinstance(node, ast.Constant) else self.values.get(node)


def freeze(
    items: Sequence[layout.ModuleItem], postponed: bool, write: Callable[[object, str], str]
) -> tuple[list[layout.ModuleItem], set[str]]:
    """The items with values in place of expressions, and the names of those that changed.

    `write` gives the text of a value, and may add the imports that it needs to `items`.
    """
    trial = _TrialImport(items, postponed, deferred_reads=False)
    texts: dict[layout.ModuleItem, str] = {}
    for item, places in trial.places.items():
        edits: dict[ast.AST, str] = {}
        for place in places:
            value = trial.snapshots.get(place.node, _UNWRITABLE)
            if value is _UNWRITABLE or any(node in edits for node in place.ancestors()):
                continue
            if _can_replace(place, trial) and any(map(trial.is_unsettled, ast.walk(place.node))):
                edits[place.node] = write(value, f'a value in "{item.name}"')
        if edits:
            texts[item] = layout.replace_nodes(item.text, trial.trees[item].body[0], edits)
    return [item.but(text=texts.get(item, item.text)) for item in items], {item.name for item in texts}


def reads_on_import(items: Sequence[layout.ModuleItem], postponed: bool) -> int:
    """How many reads from outside, other than of secrets, importing the copy still makes."""
    trial = _TrialImport(items, postponed, deferred_reads=True)
    reads = (node for node in trial.values if _is_read(node) or trial.is_given_a_file(node))
    return sum(not trial.touches_secret(node) for node in reads)


def _is_read(node: ast.AST) -> bool:
    """`x.read()`, `os.environ["A"]` or `os.environ.get("A")`, going by the names alone."""
    if not isinstance(node, ast.Call | ast.Subscript):
        return False
    head = node.func if isinstance(node, ast.Call) else node.value
    if last_name(getattr(head, "value", head)) in ("environ", "argv"):
        return True
    name = last_name(head)
    return bool(_READS.fullmatch(name)) and (isinstance(node, ast.Call) or name in ("environ", "argv"))


def _can_watch(place: NodePlace) -> bool:
    """Whether a call may stand where the node does, and nothing depends on its spelling."""
    node, parent = place.node, place.parent_node
    if is_assigned(node) or not isinstance(node, (ast.Name, *_VALUES)):
        return False
    around = [node, *place.ancestors()]
    if node is getattr(parent, "format_spec", None) or any(isinstance(each, ast.pattern) for each in around):
        return False
    return not place.in_annotation or any(isinstance(each, ast.Call) for each in around)


def _can_replace(place: NodePlace, trial: _TrialImport) -> bool:
    around = list(place.ancestors())
    statement = next(node for node in around if isinstance(node, ast.stmt))
    in_text = any(isinstance(node, ast.JoinedStr) for node in around)
    assigns = any(isinstance(node, ast.NamedExpr) for node in ast.walk(place.node))
    if place.scope.kind not in ("module", "class") or isinstance(around[0], ast.Expr) or in_text or assigns:
        return False
    # A vault stores no secret, and one that is read from a file is known only by the name that it gets.
    names = [*getattr(statement, "targets", ()), getattr(statement, "target", statement)]
    named = [*map(last_name, names), *(node.arg or "" for node in around if isinstance(node, ast.keyword))]
    return not trial.touches_secret(place.node) and not any(map(layout.is_secret_name, named))


def _is_settled(function: Any) -> bool:
    name = str(getattr(function, "__name__", ""))
    if _READS.fullmatch(name):
        return False
    owner = getattr(function, "__self__", None)
    if isinstance(owner, PurePath):
        return hasattr(PurePath, name)
    if inspect.isbuiltin(function) and not isinstance(owner, ModuleType | None):
        function = owner if isinstance(owner, type) else type(owner)
    module = str(getattr(function, "__module__", None) or type(function).__module__)
    package = module.partition(".")[0].lstrip("_")
    if package == "pathlib":
        return isinstance(function, type)
    is_path_function = any(function is each for each in _SETTLED_PATH_FUNCTIONS)
    return is_path_function or (package in _SETTLED_PACKAGES and sources.is_installed(module))


def _snapshot(value: object) -> object:
    def refer(part: object) -> str | None:
        if isinstance(part, ModuleType):
            return "module" if sources.is_installed(part.__name__) else None
        return "class" if isinstance(part, type) and sources.find_export(part, "") else None

    if not callable(value):
        with suppress(BuilderError, TypeError):
            layout.LiteralWriter("", refer).write(value)
            return copy.deepcopy(value)
    return _UNWRITABLE


def _wrap(node: Any, numbers: Mapping[ast.AST, int]) -> Any:
    """A copy of the tree, in which each numbered node passes its value through `__seen__`."""
    if isinstance(node, list):
        return [_wrap(each, numbers) for each in node]
    if not isinstance(node, ast.AST):
        return node
    new: Any = copy.copy(node)
    for name, value in ast.iter_fields(node):
        setattr(new, name, _wrap(value, numbers))
    return ast.Call(ast.Name("__seen__"), [ast.Constant(numbers[node]), new], []) if node in numbers else new
