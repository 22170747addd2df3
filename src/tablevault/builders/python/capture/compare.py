"""Decides whether an object made by the captured text is like the live one."""

import enum
import functools
import re
from collections.abc import Hashable, Mapping, Set
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, ForwardRef, cast, get_args, get_origin

from tablevault.builders.python.capture import sources
from tablevault.builders.python.capture.layout import SCALARS
from tablevault.values.records import Mutable

# Where an object was defined, and what libraries derive from its other attributes or fill in later.
_INCIDENTAL = re.compile(
    r"__(module|qualname|dict|weakref|firstlineno|static_attributes|slotnames|signature|class_vars"
    r"|annotat\w+|forward_\w+|pydantic_(?!fields__|decorators__)\w+)__|_abc_impl|cls_ref|"
    r"_original_(annotation|assignment)|_value2member_map_"
)
# What capturing may change in an annotation that is text: module prefixes, numbered names, quotes.
_RESPELLED = re.compile(r"\w+\.|_\d+\b|['\" ]")


class Comparison(Mutable):
    """`copies` maps the id of each captured object to its copy; `verified` holds the captured code."""

    copies: Mapping[int, object]
    verified: Set[Hashable]
    _assumed: dict[tuple[int, int], object] = {}
    _inside_library: bool = False

    def same(self, live: object, copy: object) -> bool:
        is_its_copy = id(live) in self.copies and self.copies[id(live)] is copy
        if live is copy or is_its_copy or (id(live), id(copy)) in self._assumed:
            return True
        self._assumed[id(live), id(copy)] = (live, copy)
        return self.same_inside(live, copy)

    def same_inside(self, live: Any, copy: Any) -> bool:
        if isinstance(live, ForwardRef):  # The copy has it in quotes.
            return self._same_annotation(live.__forward_arg__, getattr(copy, "__forward_arg__", copy))
        if get_origin(live) is not None:
            return self.same(get_origin(live), get_origin(copy)) and self.same(get_args(live), get_args(copy))
        if not self.same(type(live), type(copy)):
            return False
        if type(live) in SCALARS:
            return repr(live) == repr(copy) if isinstance(live, float | complex) else bool(live == copy)
        if isinstance(live, type):
            return sources.is_own_class(live) and self._same_class(live, copy)
        if isinstance(live, FunctionType):
            return self._same_function(live, copy)
        if isinstance(live, ModuleType):
            return bool(live.__name__ == copy.__name__)
        if isinstance(live, dict | list | set) and self._inside_library and not copy:
            return True  # A cache or a tally that calls have filled.
        if isinstance(live, Mapping):
            return self.same(list(live.items()), list(copy.items()))
        if isinstance(live, list | tuple):
            return len(live) == len(copy) and all(map(self.same, live, copy))
        if isinstance(live, set | frozenset):
            unmatched = copy - live
            afresh = functools.partial(Comparison, self.copies, self.verified)
            matched = (any(afresh().same(item, other) for other in unmatched) for item in live - copy)
            return len(live) == len(copy) and all(matched)
        return self.same(_state(live), _state(copy))

    def _same_class(self, live: type, copy: type) -> bool:
        for cls in (live, copy):
            # A Pydantic model with a forward reference is finished on first use, which one may have had.
            if vars(cls).get("__pydantic_complete__") is False:
                cast(Any, cls).model_rebuild(raise_errors=False, _parent_namespace_depth=0)
        attributes, copied = _attributes(live), _attributes(copy)
        for each in (attributes, copied):
            if "__dataclass_fields__" in each and str(each.get("__doc__")).startswith(f"{live.__name__}("):
                del each["__doc__"]  # Generated, with the names of modules in it.
        if live.__name__ != copy.__name__ or not self.same(live.__bases__, copy.__bases__):
            return False
        return self._same_annotations(live, copy) and self.same(attributes, copied)

    def _same_function(self, live: FunctionType, copy: FunctionType) -> bool:
        code, copied = live.__code__, copy.__code__
        # Captured code compiles differently once its variables are the module's, or are renamed.
        respelled = id(live) in self.copies or copied.co_name.startswith(code.co_name)
        signature = sources.signature(code)
        if signature != sources.signature(copied) and not (respelled and signature in self.verified):
            return False
        cells, copied_cells = cell_values(live), cell_values(copy)
        shared = [name for name in cells if name in copied_cells]
        outer, self._inside_library = self._inside_library, not sources.is_own_function(live)
        try:
            is_alike = self.same(_state(live), _state(copy)) and self._same_annotations(live, copy)
            return is_alike and all(self.same(cells[name], copied_cells[name]) for name in shared)
        finally:
            self._inside_library = outer

    def _same_annotations(self, live: object, copy: object) -> bool:
        ours, theirs = sources.annotations_of(live), sources.annotations_of(copy)
        return list(ours) == list(theirs) and all(map(self._same_annotation, ours.values(), theirs.values()))

    def _same_annotation(self, live: object, copy: object) -> bool:
        if isinstance(live, str) and isinstance(copy, str):
            return _RESPELLED.sub("", live) == _RESPELLED.sub("", copy)
        return self.same(live, copy)


def cell_values(function: FunctionType) -> dict[str, object]:
    """The variables that the function closes over, less those that have no value yet."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def _attributes(value: object) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", {})
    return {name: attributes[name] for name in sorted(attributes) if not _INCIDENTAL.fullmatch(name)}


def _state(value: Any) -> object:
    if isinstance(value, FunctionType):
        return value.__defaults__, value.__kwdefaults__, value.__doc__, _attributes(value)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, classmethod | staticmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, functools._lru_cache_wrapper):
        return value.cache_parameters(), value.__wrapped__
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    attributes = _attributes(value)
    for cls in type(value).__mro__:
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not _INCIDENTAL.fullmatch(name):
                attributes[name] = getattr(value, name, None)
    if type(value).__module__ == "dataclasses" and isinstance(attributes.get("type"), str):
        del attributes["type"]  # Already compared, as the class's annotation.
    # A type with its own way to be pickled says there what its state is, without its caches.
    if any("__reduce__" in vars(cls) for cls in type(value).__mro__[:-1]):
        with suppress(Exception):
            if isinstance(parts := value.__reduce__(), tuple):
                return parts[1:3], [list(items or ()) for items in parts[3:5]]
    return attributes, value.__getnewargs__() if isinstance(value, str | int | float | bytes) else None
