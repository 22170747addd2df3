"""Find the instance in which a cell was executed or written, behind any edits since."""

from dataclasses import dataclass

import numpy as np

from tablevault.provenance.sources import InstanceCache
from tablevault.reads.explain.attempts import Origin
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.store.records import BuilderInfo
from tablevault.values.keys import find_rows


@dataclass(frozen=True)
class MadeBy:
    """With no builder, an author wrote the cell."""

    instance: Instance
    row: int
    builder: BuilderInfo | None = None
    origin: Origin | None = None


def find_made_by(
    cache: InstanceCache, instance: Instance, row: int, column: str, mark: Mark | None
) -> MadeBy:
    if mark and mark.state == "written":
        return MadeBy(instance, row)
    if instance.column_info(column).builder is None:
        return MadeBy(_writer(cache, instance, column), row)
    if (executed := unedited(cache, instance)) is not instance and not executed.archived:
        if (then := same_row(cache, instance, row, executed)) < 0:  # added by hand, and corrected since
            return MadeBy(instance, row)
        instance, row = executed, then
    made_by = _executed(cache, instance, row, column)
    return _kept_from(cache, made_by, column) or made_by


def unedited(cache: InstanceCache, instance: Instance) -> Instance:
    while instance.info.edited and (origin := cache.instance(instance.info.unedited or instance.info.origin)):
        instance = origin
    return instance


def same_row(cache: InstanceCache, instance: Instance, row: int, other: Instance) -> int:
    """The position in `other` of the row with the same key, or -1."""
    own, source = cache.source(instance), cache.source(other)
    wanted = [own.stored(name).take(np.array([row])) for name in source.primary_key]
    return int(find_rows(source.key_columns, wanted)[0])


def _executed(cache: InstanceCache, instance: Instance, row: int, column: str) -> MadeBy:
    builder = instance.info.builder(instance.column_info(column).builder)
    if builder is None:
        return MadeBy(instance, row)
    return MadeBy(instance, row, builder, instance.origin(builder, row))


def _kept_from(cache: InstanceCache, made_by: MadeBy, column: str) -> MadeBy | None:
    """A row that only `keep_old` keeps has its sources in the last execution that yielded it."""
    instance, catalog = made_by.instance, cache.store.catalog
    index = next((each for each in instance.info.builders if each.index), None)
    if index is None or not index.settings.get("keep_old"):
        return None
    yielded = _executed(cache, instance, made_by.row, instance.info.primary_key[0]).origin
    segment = catalog.segment(yielded[0]) if yielded else None
    operation = catalog.operation(segment.operation) if segment else None
    earlier = cache.instance(operation.instance_id) if operation else None
    if earlier is None or earlier.archived or earlier.info.id == instance.info.id:
        return None
    if column not in earlier.info.columns or earlier.info.primary_key != instance.info.primary_key:
        return None
    row = same_row(cache, instance, made_by.row, earlier)
    then = _executed(cache, earlier, row, column) if row >= 0 else None
    return then if then and then.origin == made_by.origin else None


def _writer(cache: InstanceCache, instance: Instance, column: str) -> Instance:
    """The instance whose write brought in a column that no builder made."""
    if not instance.info.builders:
        return unedited(cache, instance)
    while instance.info.edited and (origin := cache.instance(instance.info.origin)):
        before = origin.info.columns.get(column)
        operation = cache.store.catalog.operation(instance.info.operation)
        is_write = operation is not None and operation.kind == "write_instance"
        if before is None or (is_write and before.digest != instance.column_info(column).digest):
            break
        instance = origin
    return instance
