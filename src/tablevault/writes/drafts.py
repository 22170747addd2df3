"""Open drafts, and write the builders and modules that users edit."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from tablevault.builders.builder import INDEX_PREFIX
from tablevault.builders.folders import builder_label
from tablevault.errors import ArgumentError, BuilderError, NotFoundError, suggest
from tablevault.formats import yaml_file
from tablevault.store import disk, names, tables
from tablevault.store.ending import ClaimedOperation
from tablevault.store.lookup import find_kept, find_table, previous_instance, version_meant
from tablevault.store.names import check_text
from tablevault.store.records import DraftInfo, Lock, TableInfo
from tablevault.store.store import Store, Transaction
from tablevault.writes.protocol import AnyPath, Operation, Writes

FileKind = Literal["builder", "module"]

_SUFFIXES = {"builder": tables.BUILDER_SUFFIXES, "module": (".py",)}


class DraftWrites(Writes):
    def create_instance(
        self,
        table_name: str,
        version: str | None = None,
        *,
        external: bool = False,
        copy: bool = False,
        origin_id: str | None = None,
        origin_table: str | None = None,
        description: str = "",
        process_id: str | None = None,
    ) -> str:
        """Open a draft: for builders, or with `external` for `write_instance`. A replaced one is archived.

        `copy` starts from the latest instance's builders, and `origin_id` from that instance's, even a
        deleted one; `origin_table` names the table that they come from.
        """
        store = self._store
        logged = {"table": table_name, "description": description, "external": external, "copy": copy}
        logged |= {"origin_id": origin_id, "origin_table": origin_table}
        with self._operate("create_instance", process_id, **logged) as operation:
            check_text("description", description)
            origin, version = None, version_meant(store, table_name, version)
            if origin_id is not None:
                origin = find_kept(store, origin_table or table_name, check_text("origin_id", origin_id))
            elif copy or origin_table is not None:
                source = find_table(store, origin_table or table_name)
                origin = previous_instance(store, source, version)
                if origin is None:
                    raise NotFoundError(f'table "{source.name}" has no instance to copy builders from')
            builders = store.reading(origin.builder_texts) if origin and not external else {}
            table = operation.lock_draft(table_name, version)
            draft = DraftInfo(version=version, description=description, **operation.stamp())
            draft = draft.but(external=bool(external), origin=origin and origin.info.id)
            with operation.commit() as transaction:
                tables.save_draft(transaction, operation.workspace, table, draft, builders)
        return operation.id

    def create_builder_file(
        self,
        table_name: str,
        builder_name: str | None = None,
        version: str | None = None,
        *,
        text: str | None = None,
        source: AnyPath | None = None,
        process_id: str | None = None,
    ) -> str:
        """Create or replace builders of a draft: from `text`, from a file or folder, or as a template.

        Broken YAML raises `BuilderError` now; the fields are checked when the draft is planned or executed.
        """
        logged = {"table": table_name, "builder_name": builder_name}
        with self._operate("create_builder_file", process_id, **logged) as operation:
            table = find_table(self._store, table_name)
            if builder_name is None and text is None and source is None:
                builder_name = f"{table.name[:94]}_index"
            texts = _given("builder", builder_name, text, source)
            check_builders(table.name, texts)
            _, folder = _lock_builders(operation, table_name, version)
            names.check_case("builder", texts, (path.stem for path in folder.glob("*.y*ml")))
            staged = {name: operation.workspace.stage(each.encode()) for name, each in texts.items()}
            with operation.commit(arguments={"builders": list(texts)}) as transaction:
                for name, path in staged.items():
                    other = folder / f"{name}.yml"
                    transaction.replace(path, other if other.exists() else folder / f"{name}.yaml")
        return operation.id

    def delete_builder_file(
        self, table_name: str, builder_name: str, version: str | None = None, *, process_id: str | None = None
    ) -> str:
        """Move one of a draft's builders to the archive."""
        logged = {"table": table_name, "builder_name": builder_name}
        with self._operate("delete_builder_file", process_id, **logged) as operation:
            table, folder = _lock_builders(operation, table_name, version)
            path = _existing("builder", folder, builder_name, f'the draft of "{table.name}" has no builder')
            with operation.commit() as transaction:
                transaction.move(path, transaction.layout.archived_builder(table, path.stem))
        return operation.id

    def create_code_module(
        self,
        module_name: str | None = None,
        *,
        text: str | None = None,
        source: AnyPath | None = None,
        process_id: str | None = None,
    ) -> str:
        """Create or replace modules: from `text`, from a file or folder, or as a template."""
        with self._operate("create_code_module", process_id, module_name=module_name) as operation:
            commit_modules(operation, _given("module", module_name, text, source))
        return operation.id

    def delete_code_module(self, module_name: str, *, process_id: str | None = None) -> str:
        """Move a module to the archive. Instances keep their own copies."""
        with self._operate("delete_code_module", process_id, module_name=module_name) as operation:
            operation.lock([Lock("module", check_text("module_name", module_name).removesuffix(".py"))])
            path = _existing("module", self._store.layout.code, module_name, "there is no module")
            with operation.commit() as transaction:
                transaction.move(path, transaction.layout.archived_module(path.stem))
        return operation.id


def require_draft(store: Store, table: TableInfo, version: str, *, external: bool) -> DraftInfo:
    draft = tables.read_draft(store.layout, table, version)
    is_default = version == version_meant(store, table.name, None)
    named = f'"{table.name}"' if is_default else f'"{table.name}", "{version}"'
    arguments = f"{named}, external=True" if external else named
    typed = f"{table.name}{'' if is_default else f' --version {version}'}{' --external' * external}"
    if draft is None:
        others = tables.draft_versions(store.layout, table)
        also = f" It has drafts of: {', '.join(others)}." if others else ""
        way_out = f"open one with create_instance({arguments}).{also}"
        message = f'table "{table.name}" has no draft of version "{version}"; {way_out}'
        raise NotFoundError(message).advising(create_instance=typed)
    if draft.external != external:
        takes = "builders, and not write_instance" if external else "write_instance, and has no builders"
        message = f'the draft of "{table.name}" takes {takes}; replace it with create_instance({arguments})'
        raise ArgumentError(message).advising(create_instance=typed)
    return draft


def _lock_builders(operation: Operation, name: str, version: str | None) -> tuple[TableInfo, Path]:
    """Lock a draft that takes builders. Gives its table, and the folder of its builders."""
    table = operation.lock_draft(name, version := version_meant(operation.store, name, version))
    require_draft(operation.store, table, version, external=False)
    return table, tables.draft_builders(operation.store.layout, table, version)


def check_builders(table: str, texts: Mapping[str, str]) -> None:
    names.check_case("builder", texts)
    for name, text in texts.items():
        yaml_file.parse(names.check_name("builder name", name), builder_label(table, name), text)


def commit_modules(operation: Operation, texts: Mapping[str, str]) -> None:
    check_modules(texts)
    operation.lock(Lock("module", each) for each in texts)
    with operation.commit(arguments={"modules": list(texts)}) as transaction:
        names.check_case("module", texts, (path.stem for path in transaction.layout.code.glob("*.py")))
        save_modules(operation, transaction, texts)


def check_modules(texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        try:
            compile(text, f"code/{names.check_module_name(name)}.py", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
            raise BuilderError(f"code/{name}.py, line {line}: {cause}") from None


def save_modules(operation: ClaimedOperation, transaction: Transaction, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        path = transaction.layout.module(name)
        if not path.is_file() or path.read_bytes() != text.encode():
            transaction.replace(operation.workspace.stage(text.encode()), path)


def _existing(kind: FileKind, folder: Path, name: str, missing: str) -> Path:
    files = [folder / file for file in disk.read_texts(folder, *_SUFFIXES[kind])]
    if path := next((path for path in files if name in (path.stem, path.name)), None):
        return path
    raise NotFoundError(f'{missing} "{name}".{suggest(name, [path.stem for path in files])}')


def _given(kind: FileKind, name: str | None, text: str | None, source: AnyPath | None) -> dict[str, str]:
    """The files that a write is to create, by name."""
    argument, suffixes = f"{kind}_name", _SUFFIXES[kind]
    if text is not None and source is not None:
        raise ArgumentError("give either text or source")
    if name is not None:
        name = check_text(argument, name)
        name = next((name.removesuffix(suffix) for suffix in suffixes if name.endswith(suffix)), name)
    if source is None:
        if name is None:
            raise ArgumentError(f"{argument} is needed, unless source names a file or folder")
        if text is None:
            is_index = "index" in name.lower() or name.startswith(INDEX_PREFIX)
            file = "module.txt" if kind == "module" else "index.yaml" if is_index else "column.yaml"
            text = (Path(__file__).with_name("templates") / file).read_text("utf-8")
        return {name: check_text("text", text).removeprefix("\ufeff")}
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"source is the path of a file or folder, not {source!r}")
    path = Path(source).expanduser()
    try:
        files = disk.read_texts(path, *suffixes) if path.is_dir() else {path.name: path.read_bytes()}
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    if not files:
        raise ArgumentError(f"{path} holds no {suffixes[0]} file")
    if name is not None and path.is_dir():
        raise ArgumentError(f"source is a folder, whose files keep their names; leave {argument} out")
    return {name or Path(file).stem: yaml_file.decode(data, file) for file, data in files.items()}
