"""Which numbered reader a table's files were read with, and whether with OCR. It keeps both by default."""

from contextlib import suppress
from typing import Any

from tablevault.builders.functions.registry import BUILT_INS
from tablevault.formats import yaml_file
from tablevault.formats.tables import format_of
from tablevault.formats.versions import NEWEST_READER
from tablevault.store.instances import Instance
from tablevault.store.lookup import previous_instance
from tablevault.store.records import TableInfo
from tablevault.store.store import Store


def kept_reader(store: Store, table: TableInfo | None, version: str) -> int:
    """The reader for a table's next instance, where none is asked for."""

    def kept() -> int:
        before = table and previous_instance(store, table, version)
        return _oldest_reader(before) if before else NEWEST_READER

    return store.reading(kept)


def kept_ocr(store: Store, table: TableInfo | None, version: str) -> bool:
    """Whether a table's next instance reads scans, where that is not said."""

    def kept() -> bool:
        before = previous_instance(store, table, version) if table else None
        return before is not None and any(
            _arguments(before, builder.name).get("ocr") is True
            for builder in before.info.builders
            if builder.code and builder.code.built_in
        )

    return store.reading(kept)


def with_kept_reader(
    fields: dict[str, Any], store: Store, table: TableInfo | None, version: str
) -> dict[str, Any]:
    """A builder's fields. If it calls a built-in reader of documents and names no `reader`, it gains one."""
    module, arguments = str(fields.get("code_module")), fields.get("arguments")
    built_in = BUILT_INS.get(module, {}).get(str(fields.get("python_function")))
    if not (built_in and built_in.reads_documents and isinstance(arguments, dict)) or "reader" in arguments:
        return fields
    is_shadowed = fields.get("is_custom") is not False and (store.layout.code / f"{module}.py").exists()
    if is_shadowed or (reader := kept_reader(store, table, version)) <= (built_in.first_reader or 0):
        return fields
    return {**fields, "arguments": {**arguments, "reader": reader}}


def newer_reader_notes(instance: Instance) -> list[str]:
    with suppress(FileNotFoundError):  # it is being deleted or renamed
        if _oldest_reader(instance) < NEWEST_READER:
            return [
                f"a newer reader exists: to take it, pass reader={NEWEST_READER} to ingest, or among the "
                "builder's arguments; only rows whose text changes cost new calls"
            ]
    return []


def _oldest_reader(instance: Instance) -> int:
    readers = [NEWEST_READER]
    for builder in instance.info.builders:
        code = builder.code
        built_in = BUILT_INS.get(code.module, {}).get(code.function) if code and code.built_in else None
        if built_in is None or built_in.first_reader is None:
            continue
        arguments = _arguments(instance, builder.name)
        options = arguments.get("options")
        given_format = options.get("format") if isinstance(options, dict) else None
        paths = [source.path for source in instance.info.sources if source.builder == builder.name]
        # Of the table files, the readers differ only on workbooks.
        if not built_in.watch or any(format_of(path, given_format) == "excel" for path in paths):
            reader = arguments.get("reader") or built_in.first_reader
            readers.append(reader if type(reader) is int else NEWEST_READER)
    return min(readers)


def _arguments(instance: Instance, builder: str) -> dict[str, Any]:
    fields = yaml_file.parse(builder, builder, instance.builder_texts()[builder]).fields
    return dict(fields.get("arguments") or {})
