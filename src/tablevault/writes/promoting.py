"""Make a version the current one, of one table or of a whole pipeline."""

from collections.abc import Sequence
from contextlib import suppress

from tablevault.errors import ArgumentError, CheckError, NotFoundError, suggest
from tablevault.provenance.sources import InstanceSource, source_so_far
from tablevault.reads.staleness import Inspector
from tablevault.store import names, tables
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.writes.checking import run_checks
from tablevault.writes.corrections.editing import Edit, follow_corrections
from tablevault.writes.protocol import Operation, Overtaken, corrections_lock


def promote(operation: Operation, name: str | None, version: str | None) -> None:
    if version is None:
        raise ArgumentError("every table has a current version, so name the one that readers are to get")
    store, catalog = operation.store, operation.store.catalog
    operation.update(version=names.check_version(version))
    if name is None:
        having = (each for each in catalog.tables() if catalog.latest(each.id, version))
        if not (chosen := [each for each in having if not each.has_one_instance]):
            known = {each for table in catalog.tables() for each in catalog.versions(table.id)}
            raise NotFoundError(f'no table has a version "{version}".{suggest(version, sorted(known))}')
        operation.lock(map(corrections_lock, chosen))
    else:
        chosen = [operation.lock_table(name, lambda table: [corrections_lock(table)])]
        _check_alone(store, chosen[0], version)
    while not operation.has_ended:
        with suppress(Overtaken):
            _commit(
                operation, [find_instance(store, find_table(store, e.name), version=version) for e in chosen]
            )


def _check_alone(store: Store, table: TableInfo, version: str) -> None:
    if table.has_one_instance:
        why = "has side effects" if table.has_side_effects else "is single_active"
        raise ArgumentError(
            f'"{table.name}" {why}, so only its newest instance can be read, whatever its version'
        )
    for edge, source in Inspector(store).upstream(find_instance(store, table, version=version)):
        is_followed = isinstance(source, Instance) and source.info.version == version and not edge.selector
        if is_followed and tables.current_version(store.catalog, find_table(store, edge.table)) not in (
            None,
            version,
        ):
            raise ArgumentError(
                f'"{table.name}" ({version}) reads version "{version}" of "{edge.table}", which is not '
                f'current. Promote that first, or all at once with promote(None, "{version}")'
            )


def _commit(operation: Operation, instances: Sequence[Instance]) -> None:
    """Raises `Overtaken` if one of them was followed by another meanwhile."""
    catalog, edits = operation.store.catalog, {}
    for instance in instances:
        if instance.info.corrections != instance.table.corrections:
            if not operation.hold(instance):
                raise Overtaken
            follow_corrections(edit := Edit(operation, instance))
            edit.update(description="promoted, with the table's corrections")
            edit.stage()
            edits[instance.info.id] = edit
        own = (
            source_so_far(edits[instance.info.id]) if instance.info.id in edits else InstanceSource(instance)
        )
        is_new = tables.current_version(catalog, instance.table) != instance.info.version
        broken = run_checks(operation, instance.table, own) if is_new else []
        if instance.info.is_rejected or (broken and not operation.info.arguments.get("skip_checks")):
            said = "".join(f"\n  {each}" for each in broken)
            way_out = (
                "Write it again with" if instance.info.is_rejected else "To promote it all the same, pass"
            )
            raise CheckError(
                f'version "{instance.info.version}" of "{instance.table.name}" fails its checks, so nothing '
                f'was promoted. {way_out} skip_checks="a reason".{said}'
            ).advising("skip_checks")
    with operation.commit() as transaction:
        if any(catalog.latest(each.table.id, each.info.version) != each.info for each in instances):
            raise Overtaken
        for instance in instances:
            table, info = catalog.table(instance.table.id) or instance.table, instance.info
            was = tables.current_version(catalog, table)
            tables.save(transaction, operation.workspace, tables.with_current(catalog, table, info.version))
            made = edits[info.id].commit(transaction, operation.info) if info.id in edits else info.id
        if operation.info.table_id:
            operation.update(instance_id=made, arguments={"was": was})
        else:
            operation.note(f"promoted {', '.join(each.table.name for each in instances)}")
