"""Run a table's checks on a new instance, and decide whether readers may get it."""

from typing import TYPE_CHECKING, Any

import msgspec

from tablevault.builders.references.source import Source
from tablevault.errors import ArgumentError, CheckError, counted, warn
from tablevault.provenance.sources import InstanceSource, source_so_far
from tablevault.store import names, tables
from tablevault.store.building import InstanceBuilder
from tablevault.store.lookup import current_instance
from tablevault.store.records import TableInfo
from tablevault.store.store import Transaction
from tablevault.values.text import shorten
from tablevault.writes.protocol import Operation

if TYPE_CHECKING:
    from tablevault.reads.checks import BrokenCheck


def given_checks(checks: names.Names, skip_checks: str | None) -> dict[str, Any]:
    """The two arguments as an operation logs them. Its commit reads them from there."""
    if skip_checks is not None and not (isinstance(skip_checks, str) and skip_checks.strip()):
        given = shorten(skip_checks)
        raise ArgumentError(f"skip_checks is the reason to publish all the same, and not {given}")
    listed = tuple(each.strip().rstrip(";") for each in names.as_names("checks", checks))
    return {"checks": None if checks is None else listed, "skip_checks": skip_checks}


def _checks_of(operation: Operation, table: TableInfo) -> tuple[str, ...]:
    return tuple(operation.info.arguments.get("checks", table.checks or ()))


def save_checks(operation: Operation, transaction: Transaction, table_id: str) -> None:
    table = transaction.catalog.table(table_id)
    if table and (checks := _checks_of(operation, table)) != (table.checks or ()):
        tables.save(transaction, operation.workspace, table.but(checks=checks or msgspec.UNSET))


def run_checks(
    operation: Operation, table: TableInfo, own: Source, *, raises: bool = False
) -> "list[BrokenCheck]":
    """The checks that `own` fails, as it is about to replace the table's current instance."""
    if not (checks := _checks_of(operation, table)):
        return []
    from tablevault.reads.checks import broken_checks

    previous = InstanceSource(before) if (before := current_instance(operation.store, table)) else None
    broken = broken_checks(operation.store, checks, own, previous, raises=raises)
    if broken and (reason := operation.info.arguments.get("skip_checks")):
        operation.note(f"published although {counted(len(broken), 'check')} failed: {reason}")
    return broken


def judge(operation: Operation, instance: InstanceBuilder) -> CheckError | None:
    """Record which checks an instance fails. If it is rejected, change its version and return the error.

    A correction or a merge is somebody's work, so it is kept and only reported.
    """
    info, catalog = instance.info, operation.store.catalog
    instance.update(failed_checks=msgspec.UNSET)
    table = catalog.table(info.table_id)
    if table is None or (current := tables.current_version(catalog, table)) not in (None, info.version):
        return None
    if not (broken := run_checks(operation, table, source_so_far(instance), raises=not info.edited)):
        return None
    instance.update(failed_checks={each.check: each.count for each in broken})
    said = "\n".join(f"  {each}" for each in broken)
    if info.edited:
        operation.note(*(f"it is kept, but the check {each.check} fails now" for each in broken))
        warn(f'"{table.name}" now fails {counted(len(broken), "check")}:\n{said}')
    if info.edited or operation.info.arguments.get("skip_checks"):
        return None
    instance.update(version=(version := names.rejected_version(current or names.BASE)), aside=True)
    return CheckError(
        f'"{table.name}" fails {counted(len(broken), "check")}, so nothing was published:\n{said}\n'
        f'Its calls are kept, and get_dataframe("{table.name}", version="{version}") has the rows. '
        'To publish them all the same, pass skip_checks="a reason".'
    ).advising("skip_checks")
