"""Check a whole workflow before any of it runs, from the names of its tables and columns alone."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from tablevault.builders.python.statements import uses_name
from tablevault.builders.references.source import Source
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.prepare import load_steps
from tablevault.provenance.actor import PLANNING, Actor
from tablevault.provenance.sources import NotKnownYet
from tablevault.store import names
from tablevault.store.lookup import current_instance, find_selected, find_table
from tablevault.writes.build.table_files import TableFiles


def check(actor: Actor, workflow: Mapping[str, TableFiles], modules: Mapping[str, str], version: str) -> None:
    """Raise for a fault that no earlier table's rows could mend. `workflow` is upstream first."""
    store = actor.store
    coming: dict[str, Source | None] = {}
    """Each table as its builders will make it; None where its columns depend on data."""
    makes_tables = any(uses_name(name, text, "current_vault") for name, text in modules.items())

    def find(name: str, selector: str | None) -> Source:
        if name.startswith("_"):
            raise NotKnownYet
        if selector in (None, version) and names.normal(name) in coming:
            return coming[names.normal(name)] or _not_known()
        if makes_tables:
            raise NotKnownYet
        info = find_selected(store, find_table(store, name), selector).info
        return _outline(name, list(info.columns), info.primary_key)

    for name, files in workflow.items():
        try:
            texts = files.builders(store, version, find)
            steps = load_steps(name, texts, modules, find, {"id": PLANNING, "author": actor.author})
        except NotKnownYet:
            coming[names.normal(name)] = None
            continue
        columns = [column for step in steps for column in step.builder.columns]
        table = store.catalog.table_named(name)
        own, latest = (current_instance(store, table, each) if table else None for each in (version, None))
        if own and latest and store.reading(own.builder_texts) == texts:
            columns += latest.info.columns  # it may not run, and then its latest instance is what is read
        coming[names.normal(name)] = (
            None
            if ALL_COLUMNS in columns
            else _outline(name, list(dict.fromkeys(columns)), steps[0].builder.spec.primary_key)
        )


def _outline(name: str, columns: Sequence[str], primary_key: Sequence[str]) -> Source:
    return Source(name, 0, columns, primary_key, lambda column: _not_known())


def _not_known() -> NoReturn:
    raise NotKnownYet
