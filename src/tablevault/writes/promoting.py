"""Make another version the one that readers get."""

from collections.abc import Sequence
from contextlib import suppress

from tablevault.errors import ArgumentError, CheckError, NotFoundError, suggest, warn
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
        _check_can_promote_alone(store, chosen[0], version)
    while not operation.has_ended:
        with suppress(Overtaken):
            latest = [find_instance(store, find_table(store, each.name), version=version) for each in chosen]
            _commit_promotion(operation, latest)
    inspector = Inspector(store)
    for table in chosen:
        if reasons := inspector.staleness(find_instance(store, find_table(store, table.name))).reasons:
            warn(f'"{table.name}" is promoted, and stale until refresh: {"; ".join(reasons)}')


def _check_can_promote_alone(store: Store, table: TableInfo, version: str) -> None:
    if table.has_one_instance:
        why = "has side effects" if table.has_side_effects else "is single_active"
        outcome = "only its newest instance can be read, whatever its version"
        raise ArgumentError(f'"{table.name}" {why}, so {outcome}')
    if (instance := find_instance(store, table, version=version)).info.is_rejected:
        return  # its checks refuse it
    for edge, source in Inspector(store).upstream(instance):
        if not isinstance(source, Instance) or source.info.version != version or edge.selector:
            continue
        if tables.current_version(store.catalog, source.table) not in (None, version):
            raise ArgumentError(
                f'"{table.name}" ({version}) reads version "{version}" of "{edge.table}", which is not '
                f'current. Promote that first, or all at once with promote(None, "{version}")'
            )


def _promoted(operation: Operation, instance: Instance) -> Edit | None:
    """What readers are to get in its place: one with the table's corrections, and with its failed checks."""
    table, info = instance.table, instance.info
    is_new = tables.current_version(operation.store.catalog, table) != info.version
    is_forced = bool(operation.info.arguments.get("skip_checks"))
    changes = Inspector(operation.store).changed_sources(instance).reasons if is_new and not is_forced else ()
    if changes:
        raise ArgumentError(
            f'version "{info.version}" of "{table.name}" is stale, so nothing was promoted: '
            f'{"; ".join(changes)}. First refresh("{table.name}", "{info.version}"), '
            'or pass skip_checks="a reason".'
        ).advising("skip_checks", refresh=table.name)
    edit = _edit(operation, instance) if info.corrections != table.corrections else None
    own = source_so_far(edit) if edit else InstanceSource(instance)
    broken = run_checks(operation, table, own) if is_new else []
    if info.is_rejected or (broken and not is_forced):
        said = "".join(f"\n  {each}" for each in broken)
        way_out = "Write it again with" if info.is_rejected else "To promote it all the same, pass"
        raise CheckError(
            f'version "{info.version}" of "{table.name}" fails its checks, so nothing '
            f'was promoted. {way_out} skip_checks="a reason".{said}'
        ).advising("skip_checks")
    if broken:
        edit = edit or _edit(operation, instance)
        edit.update(failed_checks={each.check: each.count for each in broken})
    if edit:
        edit.stage()
    return edit


def _edit(operation: Operation, instance: Instance) -> Edit:
    if not operation.hold(instance):
        raise Overtaken
    follow_corrections(edit := Edit(operation, instance))
    edit.update(description="promoted, with the table's corrections")
    return edit


def _commit_promotion(operation: Operation, instances: Sequence[Instance]) -> None:
    """Raises `Overtaken` if one of them was followed by another meanwhile."""
    catalog, edits = operation.store.catalog, [_promoted(operation, each) for each in instances]
    with operation.commit() as transaction:
        if any(catalog.latest(each.table.id, each.info.version) != each.info for each in instances):
            raise Overtaken
        for instance, edit in zip(instances, edits, strict=True):
            table, info = catalog.table(instance.table.id) or instance.table, instance.info
            was = tables.current_version(catalog, table)
            tables.save(transaction, operation.workspace, tables.with_current(catalog, table, info.version))
            made = edit.commit(transaction, operation.info) if edit else info.id
        if operation.info.table_id:
            operation.update(instance_id=made, arguments={**operation.info.arguments, "was": was})
        else:
            operation.note(f"promoted {', '.join(each.table.name for each in instances)}")
