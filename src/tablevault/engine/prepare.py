"""Load a job's builders, check all that can be checked without a call, and put them in order."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from graphlib import CycleError, TopologicalSorter
from itertools import chain, product
from typing import Any

from tablevault.builders.builder import Builder, is_index_file, load_builder, located, only_index
from tablevault.builders.expanding import Earlier
from tablevault.builders.folders import builder_label
from tablevault.builders.python.own_packages import drop_outdated, drop_readers, remember_imported
from tablevault.builders.references import syntax
from tablevault.builders.references.resolve import Resolver, Use
from tablevault.builders.references.source import Source
from tablevault.builders.references.syntax import parse_value, quote
from tablevault.builders.spec import ALL_COLUMNS, Setup
from tablevault.builders.this_row import ThisRow, with_references
from tablevault.errors import BudgetError, BuilderError, NotFoundError, TableReferenceError
from tablevault.formats import yaml_file
from tablevault.formats.yaml_file import BuilderFile
from tablevault.provenance.flows import COPY
from tablevault.provenance.sources import NotKnownYet, written_name
from tablevault.store.records import Correction, FormerName, Rename, renames_of
from tablevault.values.column import Column
from tablevault.values.records import Mutable, Record

Find = Callable[[str, str | None], Source]
ByName = Mapping[str, str]


class Past(Record, frozen=True):
    """What a builder's columns were called before, so that its calls and corrections stay with it."""

    columns: tuple[tuple[str, ...], ...] = ()
    """All of them, before each rename."""
    names: Mapping[str, tuple[FormerName, ...]] = {}
    """Each one's former names."""


class Step(Mutable):
    """One builder, checked."""

    builder: Builder
    keywords: dict[str, str]
    uses: list[tuple[str, Use]]
    """What its inputs read, as far as that is known before the rows are."""
    uses_are_all: bool = True
    needs: set[str] = set()
    """The columns of this table that it reads."""
    function: Callable[..., Any] | None = None
    setup: Setup | None = None
    past: Past = Past()
    row: ThisRow | None = None

    @property
    def reads_own_rows(self) -> bool:
        return not self.needs.isdisjoint(self.builder.columns)


def computed_columns(steps: Sequence[Step]) -> set[str]:
    """The columns of all builders but the index builder."""
    return {name for step in steps[1:] for name in step.builder.columns}


def renames_in(steps: Sequence[Step]) -> list[Rename]:
    former = {name: names for step in steps for name, names in step.past.names.items()}
    return renames_of(former, {name for step in steps for name in step.builder.columns})


def reads_pending_cells(step: Step, among: Container[str] | None = None) -> bool:
    """Whether it reads cells that are not made yet; with `among`, in a column of one of those names."""
    read = ((use.source, name) for _, use in step.uses for name in use.columns)
    columns = (source.stored(name) for source, name in read if among is None or name in among)
    return any(why.is_pending for column in columns for why in column.failed.values())


def load_steps(
    table: str, texts: ByName, modules: ByName, find: Find, keywords: ByName, earlier: Earlier = dict
) -> list[Step]:
    """The builders in an order in which they can run. No code is imported."""
    if not texts:
        message = f'the draft of "{table}" has no builders; add them with create_builder_file'
        raise BuilderError(message).advising(create_builder_file=table)
    words = {name: {**keywords, "table": table, "builder": name} for name in texts}
    files = [yaml_file.parse(name, builder_label(table, name), text) for name, text in sorted(texts.items())]

    def load(file: BuilderFile) -> Builder:
        return load_builder(file, Resolver(find, words[file.name]), modules, earlier)

    makers = [load(file) for file in files if is_index_file(file)]
    index = only_index(makers or list(map(load, files)), f"{table}/builders")
    files = [file for file in files if file is not index.file]
    made = {file.name: _columns_of(file, Resolver(find, words[file.name])) for file in files}
    own = _OwnTable(table, [*index.columns, *chain(*made.values())], index)
    steps = [_check(index, find, words[index.name], own, index.columns)]
    own.row_sources = sources = [use.source for _, use in steps[0].uses]
    rows, builders = _with_this_row(index, sources), []
    for file in files:
        others = [name for name in own.names if name not in made[file.name] and name != ALL_COLUMNS]
        row = ThisRow(others, rows, "self.key" if own.primary_key else "index", find)
        builders.append((load(with_references(file, row, modules)), row))
    only_index([index, *(builder for builder, _ in builders)], f"{table}/builders")
    hinting = partial(_hinting, find, sources, own)
    for builder, row in builders:
        steps.append(_check(builder, hinting, words[builder.name], own, index.columns))
        steps[-1].row = row
    return in_order(steps)


def _columns_of(file: BuilderFile, resolver: Resolver) -> list[str]:
    with suppress(TableReferenceError):  # loading the builder says what is wrong, and where
        given = resolver.constant(parse_value(file.fields.get("changed_columns")), unwrap=True)
        return [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)]
    return []


def _with_this_row(index: Builder, sources: Sequence[Source]) -> dict[str, Source]:
    """The tables in which the index builder's rows can be found: by key, or by position in a plain copy."""
    key, is_copy = set(index.spec.primary_key), index.code is not None and index.code.info.function == COPY
    return {
        written_name(each): each
        for each in sources
        if (key <= {*each.names} or (each.primary_key and {*each.primary_key} <= key) if key else is_copy)
    }


class _OwnTable(Source):
    """The table being built, with no rows. It says where a column that it lacks can be had."""

    def __init__(self, table: str, names: Sequence[str], index: Builder) -> None:
        super().__init__(table, 0, names, index.spec.primary_key, lambda name: Column.of([]))
        self.row_sources: Sequence[Source] = ()
        self._no_fields = index.query.no_fields if index.query else ""

    def require(self, name: str) -> None:
        if name not in self.names:
            missing = f'table "{self.name}" has no column "{name}".'
            for source in self.row_sources:
                has_same_key = source.primary_key and {*source.primary_key} <= {*self.primary_key}
                if name in source.names and has_same_key:
                    reference = f"<<{source.name}.{quote(name)}[self.key]>>"
                    raise TableReferenceError(f"{missing} For its source's, write {reference}.")
            if self._no_fields:
                raise TableReferenceError(missing + self._no_fields)
        super().require(name)


def _hinting(find: Find, sources: Sequence[Source], own: Source, name: str, selector: str | None) -> Source:
    """A column's name in place of a table's, as in `<<text>>`, gets the whole reference as its hint."""
    try:
        return find(name, selector)
    except NotFoundError:
        for source in (*sources, own):
            if selector is None and name in source.names:
                row = "self.key" if own.primary_key and source is not own else "index"
                table = "self" if source is own else source.name
                hint = f"For this row's cell of that column, write <<{table}.{quote(name)}[{row}]>>."
                raise NotFoundError(f'there is no table "{name}". {hint}') from None
        raise


def _check(builder: Builder, find: Find, keywords: dict[str, str], own: Source, first: Sequence[str]) -> Step:
    uses = [("query", use) for use in builder.query.uses] if builder.query else []
    step = Step(builder, keywords, uses)
    for each in builder.row_references:
        with located(builder.file, *each.place), suppress(NotKnownYet):
            resolver = Resolver(find, keywords, None if builder.is_index else own, first)
            step.uses_are_all &= resolver.check(each.part)
            resolver.check_values(each.part)
        for use in resolver.uses:
            step.uses.append((each.field, use))
            if use.source is not own:
                continue
            mine = [name for name in use.columns if name in builder.columns]
            if mine and builder.cascade:
                why = "which a cascade cannot do: it asks rows in an order of its own"
                message = f"{use.reference} reads the column that is being made, {why}"
                raise builder.file.error(message, *each.place)
            if mine and (not use.by_position or builder.return_type != "row-wise"):
                cycle = f'{use.reference} makes a cycle: column "{mine[0]}" would need itself.'
                rule = "A row-wise builder can read its own columns only at earlier positions"
                raise builder.file.error(f"{cycle} {rule}, as in [index::0:self.index].", *each.place)
            step.needs.update(use.columns)
            step.uses_are_all &= not use.whole
    return step


def in_order(steps: Sequence[Step], corrections: Sequence[Correction] = (), table_id: str = "") -> list[Step]:
    """The index builder, which is first in `steps`, and then each after the columns that it reads."""
    today = {each.name: name for step in steps for name, former in step.past.names.items() for each in former}
    cells = ((each.column, cell) for each in corrections for cell in each.judged)
    judged = {(column, cell.column) for column, cell in cells if cell.table_id == table_id}
    judged |= {(column, today.get(read, read)) for column, read in judged}
    by_name = {step.builder.name: step for step in sorted(steps[1:], key=lambda step: step.builder.name)}
    maker = {column: name for name, step in by_name.items() for column in step.builder.columns}
    after = {name: {maker[c] for c in step.needs if c in maker} - {name} for name, step in by_name.items()}
    try:
        TopologicalSorter(after).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        path = " -> ".join(f"{name}.yaml" for name in cycle)
        file = by_name[cycle[0]].builder.file
        raise file.error(f"the builders' self references make a cycle: {path}", "changed_columns") from None
    # Where it makes no cycle, a builder also waits for the columns that its corrections judged, and
    # one that reads all of its own table's columns, or names them by data, waits for all.
    wishes = [(maker[a], maker[b]) for a, b in sorted(judged) if a in maker and b in maker]
    wishes += product((name for name, step in by_name.items() if _reads_any_column(step)), by_name)
    for name, other in wishes:
        if name not in _reached(after, other):
            after[name].add(other)
    sorter = TopologicalSorter({name: sorted(before) for name, before in after.items()})
    return [steps[0], *(by_name[name] for name in sorter.static_order())]


def _reads_any_column(step: Step) -> bool:
    parts = (part for each in step.builder.row_references for part in syntax.walk(each.part))
    own = (part for part in parts if isinstance(part, syntax.Reference) and part.table is None)
    return any(each.columns is None or any(map(syntax.reads_self, each.names)) for each in own)


def _reached(after: Mapping[str, set[str]], start: str) -> set[str]:
    seen, waiting = set(), [start]
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            waiting += after[name]
    return seen


def load_functions(
    steps: Sequence[Step], new_setup: Callable[[Builder], Setup], vault: str, *, capped: bool
) -> None:
    """Import each builder's code and check its arguments."""
    for step in steps:
        builder = step.builder
        if capped and (why := builder.spec.unpriced()):
            raise BudgetError(f"{builder.file.where('model')}: max_cost cannot be enforced: {why}")
        with located(builder.file, "python_function"):
            step.setup = new_setup(builder)  # one each, so that no builder sees what another's calls left
            if packages := builder.own_packages:
                drop_outdated(packages)
            step.setup.row_columns = step.row.names if step.row else ()
            with step.setup.watched(vault) if builder.has_users_code else nullcontext():
                step.function = builder.spec.make_call(step.setup)
            if packages:
                remember_imported(packages)
                if step.setup.outside:
                    step.setup.cleanup.callback(drop_readers, packages, step.setup.outside)
                step.setup.cleanup.callback(remember_imported, packages)  # those that calls import
