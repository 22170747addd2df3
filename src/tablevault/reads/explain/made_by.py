"""Find the instance in which a cell was executed or written, behind any edits since."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tablevault.formats.incoming import ARTIFACT_NAME
from tablevault.provenance.sources import InstanceCache
from tablevault.reads.explain.calls import Origin
from tablevault.reads.explain.explanation import File
from tablevault.store.arrivals import Delivery
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.store.names import url_scheme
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
    builder = instance.info.maker(column)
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


def source_file(cache: InstanceCache, instance: Instance, builder: BuilderInfo, row: int) -> File | None:
    """The file that a row was read from. Where a folder's file was not kept, the folder."""
    watched = next((each for each in instance.info.sources if each.builder == builder.name), None)
    if watched is None:
        return None
    return _file(
        cache, instance, watched.path, watched.checksum, builder.columns if watched.folder else (), row
    )


def delivered_file(cache: InstanceCache, instance: Instance, delivery: Delivery, row: int) -> File | None:
    if delivery.path is None:
        return None
    columns = [ARTIFACT_NAME] if delivery.folder else []
    return _file(cache, instance, delivery.path, delivery.checksum, columns, row)


def _file(
    cache: InstanceCache,
    instance: Instance,
    place: str,
    checksum: str | None,
    columns: Sequence[str],
    row: int,
) -> File:
    """`columns` may hold a folder's file."""
    is_local = place != "-" and not url_scheme(place)
    path, own = os.path.join(instance.layout.root, place) if is_local else place, cache.source(instance)
    for name in columns:
        if name in own.artifact_columns and (artifact := own.stored(name).value(row)):
            inside = os.path.join(path, *artifact.name.split("/")) if is_local else f"{path}/{artifact.name}"
            return File(path=inside, checksum=artifact.checksum)
    return File(path=path, checksum=checksum)
