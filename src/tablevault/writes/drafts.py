"""Open drafts, and write the builders and modules that users edit."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tablevault.builders.builder import INDEX_PREFIX
from tablevault.builders.folders import builder_label
from tablevault.errors import ArgumentError, BuilderError, NotFoundError, suggest
from tablevault.formats import yaml_file
from tablevault.provenance.actor import Actor
from tablevault.store import disk, names, tables
from tablevault.store.ending import ClaimedOperation
from tablevault.store.lookup import find_kept, find_table, previous_instance
from tablevault.store.names import check_text
from tablevault.store.records import DraftInfo, Lock, TableInfo
from tablevault.store.store import Store, Transaction
from tablevault.writes.protocol import Operation, operate

AnyPath = str | os.PathLike[str]


def require_draft(store: Store, table: TableInfo, version: str, *, external: bool) -> DraftInfo:
    draft = tables.read_draft(store.layout, table, version)
    arguments = (
        f'"{table.name}"'
        + (f', "{version}"' if version != "base" else "")
        + (", external=True" if external else "")
    )
    if draft is None:
        others = tables.draft_versions(store.layout, table)
        also = f" It has drafts of: {', '.join(others)}." if others else ""
        raise NotFoundError(
            f'table "{table.name}" has no draft of version "{version}"; '
            f"open one with create_instance({arguments}).{also}"
        ).advising(create_instance=table.name)
    if draft.external != external:
        takes = (
            "write_instance, and has no builders" if draft.external else "builders, and not write_instance"
        )
        raise ArgumentError(
            f'the draft of "{table.name}" takes {takes}; replace it with create_instance({arguments})'
        ).advising(create_instance=table.name)
    return draft


def new_draft(operation: Operation, version: str, description: str) -> DraftInfo:
    text = check_text("description", description)
    return DraftInfo(
        version=version,
        description=text,
        author=operation.info.author,
        operation=operation.id,
        created=names.now(),
    )


def create_instance(
    actor: Actor,
    name: str,
    version: str,
    *,
    external: bool,
    copy: bool,
    origin_id: str | None,
    origin_table: str | None,
    description: str,
    process_id: str | None,
) -> str:
    store = actor.store
    logged = {"external": external, "copy": copy, "origin_id": origin_id, "origin_table": origin_table}
    with operate(
        actor, "create_instance", process_id, table=name, description=description, **logged
    ) as operation:
        draft = new_draft(operation, version, description).but(external=bool(external))
        origin = None
        if origin_id is not None:
            origin = find_kept(store, origin_table or name, check_text("origin_id", origin_id))
        elif copy or origin_table is not None:
            source = find_table(store, origin_table or name)
            origin = previous_instance(store, source, names.check_version(version))
            if origin is None:
                raise NotFoundError(f'table "{source.name}" has no instance to copy builders from')
        builders = store.reading(origin.builder_texts) if origin and not external else {}
        table = operation.lock_draft(name, version)
        with operation.commit() as transaction:
            tables.save_draft(
                transaction, operation.workspace, table, draft.but(origin=origin and origin.info.id), builders
            )
    return operation.id


def create_builder_file(
    actor: Actor,
    name: str,
    builder: str | None,
    version: str,
    text: str | None,
    source: AnyPath | None,
    process_id: str | None,
) -> str:
    with operate(actor, "create_builder_file", process_id, table=name, builder_name=builder) as operation:
        table = find_table(actor.store, name)

        def template(file: str) -> str:
            return INDEX if "index" in file.lower() or file.startswith(INDEX_PREFIX) else COLUMN

        default = f"{table.name[:94]}_index" if text is None else None
        texts = _given("builder_name", builder, default, text, source, tables.BUILDER_SUFFIXES, template)
        check_builders(table.name, texts)
        table = operation.lock_draft(name, version)
        require_draft(actor.store, table, version, external=False)
        folder = tables.draft_builders(actor.store.layout, table, version)
        staged = {file: operation.workspace.stage(text.encode()) for file, text in texts.items()}
        with operation.commit(arguments={"builders": list(texts)}) as transaction:
            for file, path in staged.items():
                other = folder / f"{file}.yml"
                transaction.replace(path, other if other.exists() else folder / f"{file}.yaml")
    return operation.id


def check_builders(table: str, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        yaml_file.parse(names.check_name("builder name", name), builder_label(table, name), text)


def delete_builder_file(actor: Actor, name: str, builder: str, version: str, process_id: str | None) -> str:
    with operate(actor, "delete_builder_file", process_id, table=name, builder_name=builder) as operation:
        table = operation.lock_draft(name, version)
        require_draft(actor.store, table, version, external=False)
        folder = tables.draft_builders(actor.store.layout, table, version)
        path = _existing(
            folder, builder, tables.BUILDER_SUFFIXES, f'the draft of "{table.name}" has no builder'
        )
        with operation.commit() as transaction:
            transaction.move(path, actor.store.layout.archived_builder(table, path.stem))
    return operation.id


def create_code_module(
    actor: Actor, name: str | None, text: str | None, source: AnyPath | None, process_id: str | None
) -> str:
    with operate(actor, "create_code_module", process_id, module_name=name) as operation:
        _commit_modules(
            operation,
            _given("module_name", name, None, text, source, (".py",), lambda file: MODULE),
        )
    return operation.id


def write_modules(actor: Actor, texts: Mapping[str, str]) -> None:
    with operate(actor, "create_code_module", None) as operation:
        _commit_modules(operation, texts)


def _commit_modules(operation: Operation, texts: Mapping[str, str]) -> None:
    check_modules(texts)
    operation.lock(Lock("module", each) for each in texts)
    with operation.commit(arguments={"modules": list(texts)}) as transaction:
        save_modules(operation, transaction, texts)


def check_modules(texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        try:
            compile(text, f"code/{names.check_module_name(name)}.py", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise BuilderError(
                f"code/{name}.py, line {getattr(error, 'lineno', None) or 1}: {getattr(error, 'msg', error)}"
            ) from None


def save_modules(operation: ClaimedOperation, transaction: Transaction, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        path = transaction.layout.module(name)
        if not path.is_file() or path.read_bytes() != text.encode():
            transaction.replace(operation.workspace.stage(text.encode()), path)


def delete_code_module(actor: Actor, name: str, process_id: str | None) -> str:
    layout = actor.store.layout
    with operate(actor, "delete_code_module", process_id, module_name=name) as operation:
        operation.lock([Lock("module", check_text("module_name", name).removesuffix(".py"))])
        path = _existing(layout.code, name, (".py",), "there is no module")
        with operation.commit() as transaction:
            transaction.move(path, layout.archived_module(path.stem))
    return operation.id


def _existing(folder: Path, name: str, suffixes: Sequence[str], missing: str) -> Path:
    files = [folder / file for file in disk.read_texts(folder, *suffixes)]
    if path := next((path for path in files if name in (path.stem, path.name)), None):
        return path
    raise NotFoundError(f'{missing} "{name}".{suggest(name, [path.stem for path in files])}')


def _given(
    argument: str,
    name: str | None,
    default: str | None,
    text: str | None,
    source: AnyPath | None,
    suffixes: Sequence[str],
    template: Callable[[str], str],
) -> dict[str, str]:
    """The files that a write is to create, by name."""
    if text is not None and source is not None:
        raise ArgumentError("give either text or source")
    if name is not None:
        name = check_text(argument, name)
        name = next((name.removesuffix(suffix) for suffix in suffixes if name.endswith(suffix)), name)
    if source is None:
        if (name := default if name is None else name) is None:
            raise ArgumentError(f"{argument} is needed, unless source names a file or folder")
        return {name: template(name) if text is None else check_text("text", text).removeprefix("\ufeff")}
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


INDEX = """\
# The index builder makes the rows. Edit the values, then execute the draft.
builder_type: IndexBuilder
changed_columns: [file_name, artifact_name]   # the columns that the function gives
primary_key: [file_name]                      # unique and never null
code_module: table_generation                 # a built-in module, or one in the vault's code folder
python_function: create_paper_table_from_folder
arguments:
  folder_dir: path/to/documents
  artifact_folder: ~artifact_folder~
dtypes:
  artifact_name: artifact_string
"""

COLUMN = """\
# A column builder makes columns for the index builder's rows. Edit the values, then execute the draft.
builder_type: ColumnBuilder
changed_columns: [my_column]
code_module: my_module                        # a file in the vault's code folder
python_function: my_function
arguments:
  text: <<docs.text[self.key]>>               # the cell of "docs" with this row's key
# nthreads: 4                                 # calls in flight
# retries: 2                                  # more tries after an exception
"""

MODULE = """\
# Functions for builders. A builder's arguments arrive by name.


def my_function(text):
    return len(text.split())
"""
