"""Point out an ingest of data that was read from the vault, since it would not follow its source."""

from tablevault.errors import warn
from tablevault.store.lookup import instance_by_id
from tablevault.store.store import Store
from tablevault.writes.external import Write


def warn_if_from_the_vault(store: Store, write: Write) -> None:
    facts = getattr(write.data, "attrs", {})
    query, instance_id = facts.get("query"), facts.get("instance_id")
    source = instance_by_id(store, instance_id) if isinstance(instance_id, str) else None
    own = store.catalog.table_named(str(write.table))
    if isinstance(query, str):
        what, rows = "a query", repr(query)
    elif source and (own is None or own.id != source.table.id):
        what, rows = f'"{source.table.name}"', f'"{source.table.name}", where="..."'
    else:
        return
    warn(
        f'"{write.table}" is ingested from {what} as it is now, so it will not follow its source, and '
        f'explain will stop at it. For a table that does: build("{write.table}", rows={rows}). '
        "To keep a snapshot with no warning, call df.attrs.clear() first."
    )
