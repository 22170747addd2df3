"""Commit an instance, unless the version's last one says the same. That one's damaged files are mended."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tablevault.store.building import InstanceBuilder
from tablevault.store.lookup import current_instance, last_instance
from tablevault.store.notes import NoteKind
from tablevault.store.records import InstanceInfo
from tablevault.store.store import Store, Transaction
from tablevault.store.verify import mend
from tablevault.values.wording import counted
from tablevault.writes.protocol import Operation
from tablevault.writes.versions import warn_if_displacing


def _unchanged_notes(store: Store, info: InstanceInfo) -> tuple[str, ...]:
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


@contextmanager
def committing(operation: Operation, instance: InstanceBuilder, **changes: Any) -> Iterator[Transaction]:
    """Commit the operation with a new instance. The block runs first, in the same transaction."""
    instance.stage()
    with operation.commit(**changes) as transaction:
        yield transaction
        operation.update(instance_id=instance.commit(transaction, operation.info))


@contextmanager
def committing_news(
    operation: Operation,
    instance: InstanceBuilder,
    *,
    only_if_changed: bool = True,
    forced: bool = False,
    new_modules: Collection[str] = (),
) -> Iterator[Transaction]:
    """As `committing`, for a table that was made again. With `forced`, new calls count as a change."""
    store, new, objects = operation.store, instance.info, operation.workspace.objects
    table = store.catalog.table(new.table_id)
    before = last_instance(store, table, new.version) if table else None
    if count := mend(store, objects, before):
        operation.update(notes=(*operation.info.notes, f"mended {counted(count, 'damaged or missing file')}"))
    if (
        before
        and only_if_changed
        and _content(before.info, forced, new_modules) == _content(new, forced, new_modules)
        and before.info.sequence > before.table.retired
        and new.description in ("", before.info.description)
        and not before.damaged_files(objects.is_sound)
    ):
        with operation.commit() as transaction:
            yield transaction
            operation.update(
                instance_id=before.info.id, notes=(*operation.info.notes, *_unchanged_notes(store, new))
            )
    else:
        warn_if_displacing(operation, new)
        with committing(operation, instance) as transaction:
            yield transaction


def _content(info: InstanceInfo, with_calls: bool, modules: Collection[str]) -> Any:
    """Of the modules, only those count that the write brings along."""
    wanted = {f"code/{name}.py" for name in modules}
    return (
        {
            path: sum_
            for path, sum_ in info.checksums.items()
            if path.startswith("builders/") or path in wanted
        },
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
