"""An ingest of files that have not changed: it adds no instance, and is logged all the same."""

from collections.abc import Callable, Mapping
from functools import partial

from tablevault.engine.ingest.admitting import admit
from tablevault.formats.incoming import FILE_NAME, Batch, Incoming
from tablevault.provenance.actor import Actor
from tablevault.store.instances import Instance
from tablevault.store.store import Store
from tablevault.store.tombstones import forgotten_keys, forgotten_rows, left_out_text
from tablevault.store.watching import Watch, list_files
from tablevault.values.text import printable
from tablevault.writes.committing import unchanged_notes
from tablevault.writes.protocol import operate


def log_unchanged(
    actor: Actor,
    current: Instance,
    process_id: str | None,
    read: Callable[[], Incoming],
    dtypes: Mapping[str, str],
) -> str:
    """`read` gives the files' rows. It is called only if some of the table's rows were forgotten."""
    store = actor.store
    with operate(actor, "ingest", process_id, table=current.table.name) as operation:
        count = _count_forgotten(store, current, read, dtypes)
        with operation.commit(
            table_id=current.table.id,
            version=current.info.version,
            instance_id=current.info.id,
            notes=(*([left_out_text(count)] if count else []), *unchanged_notes(store, current.info)),
        ):
            pass
    actor.announce(operation.info)
    return operation.id


def file_names(folder: Watch) -> Incoming:
    """A folder's keys alone, for which no file is opened."""
    return Incoming([Batch(lambda: {FILE_NAME: list(map(printable, list_files(folder)))})])


def _count_forgotten(
    store: Store, current: Instance, read: Callable[[], Incoming], dtypes: Mapping[str, str]
) -> int:
    """The instance cannot tell, as the rows may have been forgotten since it was made."""
    if not (forgotten := forgotten_keys(store, current.table)):
        return 0
    key = current.info.primary_key
    leave_out = partial(forgotten_rows, forgotten, primary_key=key)
    return sum(admit(each, key, dtypes, leave_out, keeps_failed=True).left_out for each in read().batches)
