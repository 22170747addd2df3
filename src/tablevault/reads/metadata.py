"""The eight metadata tables. Their columns are public: add some, but change none."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import pyarrow as pa

from tablevault.builders.folders import read_modules
from tablevault.errors import NotFoundError, suggest
from tablevault.provenance.flows import flows
from tablevault.provenance.keys import key_cells
from tablevault.reads import ledger, listing
from tablevault.reads.processes import TALLY, live_tally, operation_row
from tablevault.store import names, tables
from tablevault.store.corrections import correction_history, open_conflicts
from tablevault.store.ending import as_it_stands, recover
from tablevault.store.instances import Instance
from tablevault.store.lookup import all_instances, current_instance, version_read
from tablevault.store.marks import COUNTED
from tablevault.store.records import Correction, TableInfo
from tablevault.store.store import Store
from tablevault.values import slices
from tablevault.values.column import Frame
from tablevault.values.keys import in_type_of

_MADE = "description, author, process_id, created time"
_INSTANCE = "table, table_id, instance_id, version, deleted flag"

TYPES: dict[str, listing.Types] = {
    "_tables": listing.schema(
        f"table, table_id, {_MADE}, single_active flag, has_side_effects flag, aliases names",
        "instances count, latest, rows count, drafts names, deleted flag, current",
    ),
    "_instances": listing.schema(
        f"{_INSTANCE}, {_MADE}, status, active flag, latest flag, external flag, edited flag, origin",
        "rows count, columns names, types names, primary_key names, failed count, corrected count",
        "notes names",
        *(f"{state} count" for state in COUNTED),
    ),
    "_operations": listing.schema(
        "process_id, kind, status, author, root_author, parent, table, table_id, version, instance_id",
        f"started time, ended time, {TALLY}, total count, cost number",
        "error, description, decided_by, arguments, notes names",
    ),
    "_lineage": listing.schema(
        f"{_INSTANCE}, column, builder, field, reference",
        "source_table, source_table_id, source_instance_id, source_column",
    ),
    "_builders": listing.schema(
        f"{_INSTANCE}, builder, type, columns names, is_index flag, return_type, cache, model",
        "module, function, fingerprint, settings, text",
    ),
    "_code": listing.schema(f"{_INSTANCE}, module, checksum, text"),
    "_calls": ledger.TYPES,
    "_corrections": listing.schema(
        "table, table_id, correction_id, key, column, value, replaced, reason, author, process_id, time time",
        "instance_id, state, ended_by, ended time, confirmed flag, ended_in",
    ),
}


def metadata_name(name: str) -> str:
    """A metadata table's own name, matched as the names of tables are."""
    for known in TYPES:
        if names.normal(known) == names.normal(name):
            return known
    raise NotFoundError(f'there is no metadata table "{name}".{suggest(name, TYPES)}')


def metadata_frame(store: Store, name: str, columns: Collection[str] | None = None) -> Frame:
    """A metadata table as it is now, or just some of its columns."""
    name = metadata_name(name)
    if name == "_calls":
        frames = store.reading(lambda: list(ledger.Ledger(store, columns).frames()))
        frames = frames or [listing.frame_of(TYPES[name], (), columns)]
        cells = {each: slices.joined([part.columns[each] for part in frames]) for each in frames[0].columns}
        return Frame(cells, sum(part.length for part in frames))
    frame = store.reading(lambda: listing.frame_of(TYPES[name], _ROWS[name](store), columns))
    if name == "_corrections":
        for each in {"key", "value", "replaced"} & frame.columns.keys():
            column = frame.columns[each]
            frame.columns[each] = column.but(array=pa.chunked_array([listing.unquoted(column.flat)]))
    return frame


def _of_table(table: TableInfo) -> dict[str, Any]:
    return {"table": table.name, "table_id": table.id}


def _of_instance(instance: Instance) -> dict[str, Any]:
    own = {"instance_id": instance.info.id, "version": instance.info.version, "deleted": instance.archived}
    return _of_table(instance.table) | own


def _tables(store: Store) -> Iterator[listing.Row]:
    for table in store.catalog.tables(deleted_too=True):
        latest = store.catalog.latest(table.id, version_read(store, table), after=table.retired)
        yield {
            **listing.fields_of(table),
            **_of_table(table),
            "instances": len(store.catalog.instance_ids(table.id)),
            "latest": latest and latest.id,
            "rows": latest and latest.rows,
            "current": tables.current_version(store.catalog, table),
            "drafts": tables.draft_versions(store.layout, table),
        }


def _instances(store: Store) -> Iterator[listing.Row]:
    found = all_instances(store)
    current = (current_instance(store, table) for table in store.catalog.tables())
    latest = {each.info.id for each in current if each}
    for instance in found:
        info = instance.info
        is_active = not instance.archived and info.sequence > instance.table.retired
        yield {
            **listing.fields_of(info),
            **_of_instance(instance),
            "active": is_active,
            "latest": is_active and info.id in latest,
            "columns": [column.name for column in info.schema],
            "types": [column.type for column in info.schema],
            **{state: info.count(state) for state in COUNTED},
        }


def _operations(store: Store) -> Iterator[listing.Row]:
    recover(store)
    known = ledger.table_names(store)
    for info in (as_it_stands(store, each) for each in store.catalog.operations()):
        said = info.arguments.get("description") or info.arguments.get("reason")
        yield {
            **operation_row(info, live_tally(store, info)),
            "table": known.get(info.table_id, info.table),
            "description": str(said or ""),
            "arguments": listing.json_text(info.arguments),
        }


def _lineage(store: Store) -> Iterator[listing.Row]:
    known = ledger.table_names(store)
    for instance in all_instances(store):
        own = _of_instance(instance)
        for flow in flows(instance.info):
            yield {
                **listing.fields_of(flow.edge),
                **own,
                "column": flow.column,
                "source_column": flow.source_column,
                "source_table": known.get(flow.table_id, flow.edge.table),
                "source_table_id": flow.table_id,
                "source_instance_id": flow.instance_id,
            }


def _text_reader() -> Callable[[Instance, str], str]:
    """Instances share most of their files, so each is read once."""
    texts: dict[str, str] = {}

    def read(instance: Instance, name: str) -> str:
        if (checksum := instance.info.checksums[name]) not in texts:
            texts[checksum] = instance.text(name)
        return texts[checksum]

    return read


def _builders(store: Store) -> Iterator[listing.Row]:
    read = _text_reader()
    for instance in all_instances(store):
        for builder in instance.info.builders:
            model = builder.settings.get("model")
            yield {
                **_of_instance(instance),
                **listing.fields_of(builder),
                **(listing.fields_of(builder.code) if builder.code else {}),
                "builder": builder.name,
                "is_index": builder.index,
                "model": model if isinstance(model, str) else None,
                "settings": listing.json_text(builder.settings),
                "text": read(instance, f"builders/{builder.name}.yaml"),
            }


def _code(store: Store) -> Iterator[listing.Row]:
    read = _text_reader()
    for instance in all_instances(store):
        for name, checksum in instance.info.checksums.items():
            if name.startswith("code/"):
                module = name.removeprefix("code/").removesuffix(".py")
                own = {"module": module, "checksum": checksum, "text": read(instance, name)}
                yield _of_instance(instance) | own
    editable = store.between_commits(lambda: read_modules(store.layout.code))
    for module, text in editable.items():
        checksum = hashlib.sha256(text.encode()).hexdigest()
        yield {"deleted": False, "module": module, "checksum": checksum, "text": text}


def _corrections(store: Store) -> Iterator[listing.Row]:
    for table in store.catalog.tables():
        instance = current_instance(store, table)
        history = correction_history(store.layout, table, None, instance.info.renames if instance else ())
        states = _states(instance) if instance and history else {}
        conflicts = open_conflicts(store.layout, table)
        states |= {each.id: "superseded" for each in history if each.lost_to}
        for standing, lost in conflicts.items():
            states |= dict.fromkeys([standing, *(each.id for each in lost)], "conflict")
        keys = _in_todays_types(instance, [each.key for each in history])
        rows, later = [], dict[tuple[object, str], Correction]()
        for each, key in zip(reversed(history), reversed(keys), strict=True):
            cell = (key, each.column)
            ender = later.get(cell)
            if not each.lost_to:
                later[cell] = each
            if each.withdrawn:
                continue
            row = listing.fields_of(each) | _of_table(table)
            row.update(correction_id=each.id, time=each.created)
            if ender and states.get(each.id) != "conflict":  # an undo can open a settled conflict again
                act = ender.restored or ender
                row["state"] = "withdrawn" if ender.withdrawn else "superseded"
                row.update(ended_by=act.author, ended=act.created, ended_in=ender.operation)
            else:
                row["state"] = states.get(each.id, "waiting")
            rows.append(row)
        yield from reversed(rows)


def _in_todays_types(instance: Instance | None, keys: list[str]) -> list[object]:
    """Equal for keys that mean the same row, though the key has changed type between them."""
    if not instance or not keys or not (stored := instance.stored_key()):
        return list(keys)
    given = key_cells(keys, len(stored))
    parts = [in_type_of(column.blank, cells).to_pylist() for column, cells in zip(stored, given, strict=True)]
    return [text if None in key else tuple(key) for text, *key in zip(keys, *parts, strict=True)]


def _states(instance: Instance) -> dict[str, str]:
    """What became of each correction in the instance committed last."""
    return {
        mark.note: "applied" if mark.state == "corrected" else mark.state
        for name in instance.info.columns
        for _, mark in instance.marks(name)
        if mark.kind.is_verdict
    }


_READERS = (_tables, _instances, _operations, _lineage, _builders, _code, _corrections)
_ROWS = {rows.__name__: rows for rows in _READERS}
"""Each function is named for its table."""
