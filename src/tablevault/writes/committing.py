"""Commit an instance, unless it changes nothing. One that fails its table's checks is kept from readers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tablevault.errors import counted
from tablevault.store.building import InstanceBuilder
from tablevault.store.lookup import last_instance, last_rejected
from tablevault.store.notes import NoteKind
from tablevault.store.records import InstanceInfo
from tablevault.store.store import Transaction
from tablevault.store.tables import current_version
from tablevault.store.unfinished import Job
from tablevault.store.verify import mend
from tablevault.writes.checking import judge, save_checks
from tablevault.writes.protocol import Operation


@contextmanager
def committing(operation: Operation, instance: InstanceBuilder, **changes: Any) -> Iterator[Transaction]:
    """Commit the operation with a new instance. The block runs first, in the same transaction.

    Raises `CheckError`, without running the block, if the instance fails its table's checks.
    """
    _enforce_checks(operation, instance)
    with _adding(operation, instance, **changes) as transaction:
        yield transaction


@contextmanager
def _adding(operation: Operation, instance: InstanceBuilder, **changes: Any) -> Iterator[Transaction]:
    instance.stage()
    with operation.commit(**changes) as transaction:
        yield transaction
        save_checks(operation, transaction, instance.info.table_id)
        operation.update(instance_id=instance.commit(transaction, operation.info))
        if not instance.info.edited:
            _say_how_to_promote(operation, instance.info)


def _enforce_checks(operation: Operation, instance: InstanceBuilder) -> None:
    if (error := judge(operation, instance)) is None:
        return
    table = operation.store.catalog.table(instance.info.table_id)
    before = last_rejected(operation.store, table) if table else None
    instance.stage()
    with operation.ending("failed", operation.info.author, error=str(error)) as transaction:
        save_checks(operation, transaction, instance.info.table_id)
        if before is None or _content(before.info, None) != _content(instance.info, None):
            instance.commit(transaction, operation.info)
    raise error


@contextmanager
def committing_if_changed(
    operation: Operation, instance: InstanceBuilder, job: Job | None = None
) -> Iterator[Transaction]:
    """As `committing`, but add no instance if the version's last one is the same and `job` allows that.

    Either way, the last one's damaged files are mended.
    """
    _enforce_checks(operation, instance)
    store, new, objects = operation.store, instance.info, operation.workspace.objects
    table = store.catalog.table(new.table_id)
    before = last_instance(store, table, new.version) if table else None
    is_joined = operation.info.arguments.get("mode") in ("append", "upsert")
    if before and (is_joined or operation.info.kind == "refresh"):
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
        and not last_rejected(store, before.table)
        and new.description in ("", before.info.description)
        and not before.damaged_files(objects.is_sound)
    ):
        with operation.commit(instance_id=before.info.id) as transaction:
            yield transaction
            save_checks(operation, transaction, new.table_id)
            operation.note("nothing changed, so no instance was added")
            _say_how_to_promote(operation, new)
    else:
        with _adding(operation, instance) as transaction:
            yield transaction


def _content(info: InstanceInfo, job: Job | None) -> Any:
    """What counts as a change: of the modules, only the job's new ones; and calls, only if it is forced."""
    code = {f"code/{name}.py" for name in job.new_modules} if job else set()
    return (
        {path: each for path, each in info.checksums.items() if path.startswith("builders/") or path in code},
        [(column.name, column.digest, column.marks) for column in info.schema],
        [(each.name, each.pool, each.outside, each.helpers) for each in info.builders],
        [each.own_code and each.own_code.digest for each in info.builders],
        [each.calls for each in info.builders] if job and job.options.force_execute else None,
        [(each.cascade and each.cascade.state, each.trace and each.trace.revision) for each in info.builders],
        sorted(repr((e.builder, e.table, e.table_id, e.selector, e.columns)) for e in info.lineage),
        [(source.path, source.checksum) for source in info.sources],
        (info.status, info.corrections, info.primary_key, info.metadata, info.failed_checks),
        (info.unsettled, info.unjoined, any(note.kind is NoteKind.CONFLICT for note in info.typed_notes)),
    )


def _say_how_to_promote(operation: Operation, new: InstanceInfo) -> None:
    catalog = operation.store.catalog
    table = catalog.table(new.table_id)
    if table and (current := current_version(catalog, table)) not in (None, new.version):
        operation.note(
            f'readers still get version "{current}". To give them this one: promote("{table.name}", '
            f'"{new.version}"), or for every table that has it, promote(None, "{new.version}")'
        )
