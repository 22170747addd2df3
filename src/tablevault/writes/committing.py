"""Commit an instance, and warn when readers will get another version than its author may think."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tablevault.errors import TableVaultError, warn
from tablevault.store import names
from tablevault.store.building import InstanceBuilder
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance, find_table, last_instance
from tablevault.store.notes import NoteKind
from tablevault.store.records import InstanceInfo
from tablevault.store.store import Store, Transaction
from tablevault.store.unfinished import Job
from tablevault.store.verify import mend
from tablevault.values.wording import counted
from tablevault.writes.protocol import Operation


@contextmanager
def committing(operation: Operation, instance: InstanceBuilder, **changes: Any) -> Iterator[Transaction]:
    """Commit the operation with a new instance. The block runs first, in the same transaction."""
    instance.stage()
    with operation.commit(**changes) as transaction:
        yield transaction
        operation.update(instance_id=instance.commit(transaction, operation.info))


@contextmanager
def committing_if_changed(
    operation: Operation, instance: InstanceBuilder, job: Job | None = None
) -> Iterator[Transaction]:
    """As `committing`, but add no instance if the version's last one is the same and `job` allows that.

    Either way, the last one's damaged files are mended.
    """
    store, new, objects = operation.store, instance.info, operation.workspace.objects
    table = store.catalog.table(new.table_id)
    before = last_instance(store, table, new.version) if table else None
    if before and (
        operation.info.kind == "refresh" or operation.info.arguments.get("mode") in ("append", "upsert")
    ):
        for note in before.info.typed_notes:  # only writing the whole version again settles a conflict
            if note.kind is NoteKind.CONFLICT and note not in new.typed_notes:
                instance.note(note)
        new = instance.info
    if count := mend(store, objects, before):
        operation.note(f"mended {counted(count, 'damaged or missing file')}")
    if (
        before
        and (job is None or job.only_if_changed)
        and _content(before.info, job) == _content(new, job)
        and before.info.sequence > before.table.retired
        and new.description in ("", before.info.description)
        and not before.damaged_files(objects.is_sound)
    ):
        with operation.commit(instance_id=before.info.id) as transaction:
            yield transaction
            operation.note("nothing changed, so no instance was added")
            if read := _read_instead(store, new):
                operation.note(
                    f'readers still get version "{read.info.version}", which was committed later. '
                    f'To give them this one: promote("{read.table.name}", "{new.version}")'
                )
    else:
        warn_if_displacing(operation, new)
        with committing(operation, instance) as transaction:
            yield transaction


def _read_instead(store: Store, new: InstanceInfo) -> Instance | None:
    """The instance of another version that readers get, and whose place committing `new` would take."""
    table = store.catalog.table(new.table_id)
    read = current_instance(store, table) if table and not table.current and not new.aside else None
    return read if read and read.info.version != new.version else None


def _content(info: InstanceInfo, job: Job | None) -> Any:
    """What counts as a change: of the modules, only the job's new ones; and calls, only if it is forced."""
    modules = {f"code/{name}.py" for name in job.new_modules} if job else set()
    return (
        {
            path: sum_
            for path, sum_ in info.checksums.items()
            if path.startswith("builders/") or path in modules
        },
        [(column.name, column.digest, column.marks) for column in info.schema],
        [
            (
                builder.name,
                builder.pool,
                builder.own_code and builder.own_code.digest,
                builder.calls if job and job.options.force_execute else None,
                builder.cascade and builder.cascade.state,
                builder.trace and builder.trace.revision,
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


def warn_if_displacing(operation: Operation, new: InstanceInfo) -> None:
    """Before `new` is committed: say so if the tables that read this one will get another version."""
    store = operation.store
    if (before := _read_instead(store, new)) is None:
        return
    others = (current_instance(store, each) for each in store.catalog.tables() if each.id != new.table_id)
    readers = [
        each.table.name
        for each in others
        if each and any(edge.table_id == new.table_id and edge.selector is None for edge in each.info.lineage)
    ]
    if readers:
        was = before.info.version
        text = (
            f'version "{new.version}" takes the place of "{was}" for {", ".join(readers)}, '
            "from their next refresh on"
        )
        if not (before.table.single_active or before.table.has_side_effects):
            text += f'. To keep "{was}" while you try others: promote("{new.table}", "{was}")'
        operation.note(text)
        warn(f"{new.table}: {text}")


def version_written(store: Store, name: str, version: str) -> str:
    """The version that a write means. Before anything is paid, say if readers will not get it unasked."""
    if not isinstance(version, names.DefaultVersion):
        return version
    with suppress(TableVaultError):  # a new table, or a fault that the write itself reports
        if (current := find_table(store, name).current) and current != version:
            text = f'{name}: no version is named, so this goes to "{version}", but readers get "{current}"'
            warn(f'{text}. To change that one, pass version="{current}"', "version")
    return str(version)
