"""The built-in functions, by the module and function names that builders give."""

import functools
import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from tablevault.builders.context import CallError, record_detail
from tablevault.errors import ArgumentError
from tablevault.store.names import url_scheme
from tablevault.store.watching import Watch, folder_patterns, observe
from tablevault.values.records import Record


class BuiltIn(Record, frozen=True):
    module: str
    name: str
    revision: int = 1
    """Stands for its code in call keys. Raise it only when the function's results change."""
    ignores_names: bool = False
    pairs_columns: bool = False
    path_argument: str | None = None
    """Of a function that reads files outside the vault."""
    watch: Callable[[str, Mapping[str, Any]], Watch] | None = None
    """Those files, given that path and all of its arguments. With none, its result says which it read."""
    batched: str | None = None
    """If this argument alone depends on the row, calls are batches. That counts in call keys."""
    reads_documents: bool = False
    """Each call keeps a core busy in a process of its own, and a bad file fails only its row."""

    def load(self, working_directory: str) -> Callable[..., Any]:
        module = importlib.import_module(f"{__package__}.{self.module}")
        function: Callable[..., Any] = getattr(module, self.name)
        if self.path_argument is None and not self.reads_documents:
            return function

        @functools.wraps(function)
        def reading(**arguments: Any) -> Any:
            if self.path_argument:
                path = str(arguments[self.path_argument])
                if self.watch or not url_scheme(path):
                    path = os.path.normpath(os.path.join(working_directory, os.path.expanduser(path)))
                if self.watch:  # looked at first, so that an edit during the reading leaves the table stale
                    record_detail(watched=observe(self.watch(path, arguments)).to_dict())
                return function(**{**arguments, self.path_argument: path})
            try:
                return function(**arguments)
            except ArgumentError as error:
                raise CallError(str(error), "fail_row") from error

        reading.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        return reading


def _folder(path: str, arguments: Mapping[str, Any]) -> Watch:
    patterns = folder_patterns(arguments.get("extension"), arguments.get("glob"))
    return Watch(path, folder=True, patterns=patterns, recursive=bool(arguments.get("recursive")))


_table_file = functools.partial(BuiltIn, "table_generation", revision=2, watch=lambda path, _: Watch(path))
_ALL = [
    BuiltIn("table_generation", "create_paper_table_from_folder", path_argument="folder_dir", watch=_folder),
    _table_file("create_data_table_from_csv", path_argument="csv_file_path"),
    _table_file("create_data_table_from_file", path_argument="path"),
    BuiltIn("table_generation", "create_data_table_from_table"),
    BuiltIn("table_generation", "create_data_table_from_list"),
    BuiltIn("table_generation", "explode"),
    BuiltIn("ingesting", "table_files", path_argument="folder_dir", revision=2),
    BuiltIn("ingesting", "table_file", path_argument="path"),
    BuiltIn("ingesting", "folder", path_argument="folder_dir"),
    BuiltIn("ingesting", "database", path_argument="address"),
    BuiltIn("documents", "extract_text", ignores_names=True, revision=2, reads_documents=True),
    BuiltIn("documents", "extract_pages", ignores_names=True, revision=2, reads_documents=True),
    BuiltIn("documents", "split_pages"),
    BuiltIn("documents", "split_text"),
    BuiltIn("vectors", "nearest"),
    BuiltIn("matching", "similar", batched="query"),
    BuiltIn("matching", "clusters", pairs_columns=True),
]
BUILT_INS = {one.module: {each.name: each for each in _ALL if each.module == one.module} for one in _ALL}
