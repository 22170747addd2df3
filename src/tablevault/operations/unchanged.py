"""Tell when a write would add nothing to a version's last instance."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tablevault.store.instances import Instance
from tablevault.store.lookup import last_instance
from tablevault.store.records import InstanceInfo
from tablevault.store.store import Store

NOTHING_CHANGED = "nothing changed, so no instance was added"


def can_stand_in(before: Instance, builders: Mapping[str, str], description: str) -> bool:
    """Whether `before` is active, and has these builders and this description. An empty one asks for none."""
    return (
        before.info.sequence > before.table.retired
        and description in ("", before.info.description)
        and before.builder_texts() == builders
    )


def unchanged_instance(
    store: Store,
    new: InstanceInfo,
    builders: Mapping[str, str],
    modules: Mapping[str, str],
    *,
    forced: bool = False,
) -> str | None:
    """The id of the version's last instance, if `new` would say nothing more.

    `modules` are those that the write brings along. With `forced`, new calls count as a change.
    """
    table = store.catalog.table(new.table_id)
    before = last_instance(store, table, new.version) if table else None
    if before is None or _content(before.info, forced) != _content(new, forced):
        return None
    with suppress(FileNotFoundError):
        if (
            can_stand_in(before, builders, new.description)
            and modules.items() <= before.module_texts().items()
        ):
            return before.info.id
    return None


def _content(info: InstanceInfo, with_calls: bool) -> Any:
    return (
        [(column.name, column.digest, column.marks) for column in info.schema],
        [(builder.name, builder.pool, builder.calls if with_calls else None) for builder in info.builders],
        sorted(
            repr((edge.builder, edge.table, edge.table_id, edge.selector, edge.columns))
            for edge in info.lineage
        ),
        [(source.path, source.checksum) for source in info.sources],
        (info.status, info.corrections, info.primary_key),
    )
