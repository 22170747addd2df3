"""Rebuild a lost or damaged catalog from the vault's readable files."""

import os
from contextlib import suppress

from tablevault.store import calls, descriptions, log, names, system, tables
from tablevault.store.catalog import EVERYTHING, Catalog, DamagedCatalogError
from tablevault.store.layout import DESCRIPTION, Layout
from tablevault.store.records import UNFINISHED, InstanceInfo, OperationInfo, TableInfo
from tablevault.store.store import Store, writing


def rebuild_catalog(store: Store, author: str, *, only_if_damaged: bool = False) -> str | None:
    """Replace the catalog in one step, keeping the old file beside it. Gives the operation's id."""
    layout = store.layout
    with writing(), store.exclusive():
        with suppress(DamagedCatalogError):
            store.settle()
            if only_if_damaged:  # another process was quicker
                return None
        fresh = layout.metadata / ".catalog"
        journals = [path.with_name(f"{path.name}-journal") for path in (fresh, layout.catalog)]
        system.unlink(fresh)
        system.unlink(journals[0])
        catalog = Catalog.create(fresh)
        with catalog.atomic(write=True):
            _add_tables(layout, catalog)
            _add_operations(layout, catalog)
            segments = [calls.segment_info(path) for path in layout.calls.glob("*.parquet")]
            for info in sorted(segments, key=lambda info: info.created):
                catalog.put_segment(info.but(sequence=0))
        catalog.close()
        store.catalog.close()
        if layout.catalog.exists():
            os.replace(layout.catalog, layout.catalog.with_suffix(".damaged"))
        system.unlink(journals[1])  # it would be played into the new file
        os.replace(fresh, layout.catalog)
        system.sync([layout.metadata])
        operation = OperationInfo(
            id=names.new_id("op"),
            kind="rebuild_catalog",
            status="succeeded",
            author=author,
            root_author=author,
            started=names.now(),
            ended=names.now(),
        )
        with store.transaction() as transaction:
            transaction.record(operation, "succeeded", author)
        return operation.id


def _add_tables(layout: Layout, catalog: Catalog) -> None:
    for path in [*layout.tables.glob(f"*/{DESCRIPTION}"), *layout.archive.glob(f"*/{DESCRIPTION}")]:
        table = descriptions.load(path, TableInfo)
        catalog.put_table(table)
        if table.deleted:
            catalog.add_erasure(table.id, EVERYTHING)
    for root in (layout.tables, layout.archive):
        for path in root.glob(f"*/*/{DESCRIPTION}"):
            if not tables.is_draft(path.parent):
                info = descriptions.load(path, InstanceInfo)
                catalog.add_instance(info, archived=root == layout.archive)


def _add_operations(layout: Layout, catalog: Catalog) -> None:
    last: dict[str, log.Entry] = {}
    for entry, digest in log.read(layout.log):
        catalog.set_fact("log_head", digest)
        if entry:
            last[entry.operation.id] = entry
    for entry in last.values():
        catalog.put_operation(entry.operation)
        if entry.operation.status in UNFINISHED:
            catalog.add_locks(entry.operation.id, entry.locks)
