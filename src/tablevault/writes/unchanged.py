"""When a write makes what the last instance has: add no instance, and mend that one's damaged files."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tablevault.errors import FormatError
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance, last_instance
from tablevault.store.mend import mend
from tablevault.store.notes import NoteKind
from tablevault.store.records import InstanceInfo
from tablevault.store.store import Store
from tablevault.values.wording import counted
from tablevault.writes.protocol import Operation


def unchanged_notes(store: Store, info: InstanceInfo) -> tuple[str, ...]:
    """What a write says when it adds no instance. Its version does not become the latest by that."""
    notes = ["nothing changed, so no instance was added"]
    table = store.catalog.table(info.table_id)
    read = current_instance(store, table) if table and not table.current and not info.aside else None
    if read and read.info.version != info.version:
        notes.append(
            f'readers still get version "{read.info.version}", which was committed later. '
            f'To give them this one: promote("{read.table.name}", "{info.version}")'
        )
    return tuple(notes)


def can_stand_in(before: Instance, builders: Mapping[str, str], description: str) -> bool:
    """Whether `before` is active, and has these builders and this description. An empty one asks for none."""
    with suppress(FormatError, FileNotFoundError):
        return (
            before.info.sequence > before.table.retired
            and description in ("", before.info.description)
            and before.builder_texts() == builders
        )
    return False


def unchanged_instance(
    operation: Operation,
    new: InstanceInfo,
    builders: Mapping[str, str],
    modules: Mapping[str, str],
    *,
    forced: bool = False,
) -> str | None:
    """The id of the version's last instance, if `new` would say nothing more and that one is undamaged.

    `modules` are those that the write brings along. With `forced`, new calls count as a change.
    """
    before = _last(operation, new)
    if before is None or _content(before.info, forced) != _content(new, forced):
        return None
    if not can_stand_in(before, builders, new.description) or before.damaged_files(
        operation.workspace.objects.is_sound
    ):
        return None
    with suppress(FileNotFoundError):
        return before.info.id if modules.items() <= before.module_texts().items() else None
    return None


def mend_earlier_files(
    operation: Operation, new: InstanceInfo, builders: Mapping[str, str], modules: Mapping[str, str]
) -> None:
    """Before a commit: mend the damaged files whose content this write has made again."""
    objects = operation.workspace.objects
    for text in (*builders.values(), *modules.values()):
        objects.put_bytes(text.encode())
    if count := mend(operation.store, objects, _last(operation, new)):
        operation.update(notes=(*operation.info.notes, f"mended {counted(count, 'damaged or missing file')}"))


def _last(operation: Operation, new: InstanceInfo) -> Instance | None:
    table = operation.store.catalog.table(new.table_id)
    return last_instance(operation.store, table, new.version) if table else None


def _content(info: InstanceInfo, with_calls: bool) -> Any:
    return (
        [(column.name, column.digest, column.marks) for column in info.schema],
        [
            (
                builder.name,
                builder.pool,
                builder.own_code and builder.own_code.digest,
                builder.calls if with_calls else None,
                builder.cascade and builder.cascade.state,
            )
            for builder in info.builders
        ],
        sorted(
            repr((edge.builder, edge.table, edge.table_id, edge.selector, edge.columns))
            for edge in info.lineage
        ),
        [(source.path, source.checksum) for source in info.sources],
        (info.status, info.corrections, info.primary_key, info.unsettled, info.unjoined),
        any(note.kind is NoteKind.CONFLICT for note in info.typed_notes),
    )
