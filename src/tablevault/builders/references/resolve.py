"""Resolve parsed builder values against tables."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from tablevault.builders.references import resolved, syntax
from tablevault.builders.references.compound import Collection, Joined, Same, Switch
from tablevault.builders.references.resolved import FIRST, CallPlace, Cells, Fixed, Resolved, Selection
from tablevault.builders.references.source import OWN_ROW, Matches, RowTest, Source, match, written_operand
from tablevault.builders.references.syntax import Equal, Keyword, Literal, OwnKey, Part, Reference
from tablevault.errors import NotFoundError, TableReferenceError
from tablevault.values.column import Column, Rows, positions
from tablevault.values.plain import Failure
from tablevault.values.records import Mutable, Record
from tablevault.values.text import as_text


class NoMatchError(TableReferenceError):
    """A reference that must give one value matches no row."""


class Use(Record, frozen=True):
    """The columns of one source that a reference reads: an edge of the lineage."""

    reference: str
    source: Source
    columns: tuple[str, ...]
    whole: bool
    """It takes every column, so a new column changes it too."""
    by_position: bool = False


class _NamedReference(Record, frozen=True):
    """A reference whose names are known."""

    reference: Reference
    source: Source
    columns: list[str]
    heads: list[str | None]
    """The column of each condition; None for a position, and for `self.key`."""
    key_columns: list[str]

    def operand(self, literal: Literal, head: str | None, *, is_bound: bool) -> Column:
        return written_operand(self.reference.text, self.source, head, literal.text, literal.quoted, is_bound)


class Resolver(Mutable):
    """Resolves values for the rows of `own`, and notes each source that they use."""

    find: Callable[[str, str | None], Source]
    """The source for a table name and an instance id or version."""
    keywords: Mapping[str, str] = {}
    own: Source | None = None
    made_before: Sequence[str] = ()
    """What `self` stands for where it names no column: the columns of the builders before this one."""
    uses: dict[Use, None] = {}
    left_out: dict[str, int] | None = None
    """If set, selections leave out rows with failed cells, and this counts them by table."""
    keeps_failed: Callable[[str], bool] = lambda column: False
    """With `left_out`: whether a column's failed cells are handed over as `Failure` instead."""
    _read_together: dict[Source, list[str]] = {}
    _constants: dict[str, tuple[Resolved, dict[Use, None]]] = {}

    def avoid_failed_cells(self, parts: Sequence[Part], *, passes_them_on: bool, key: Sequence[str]) -> None:
        """Set how an index builder's references treat failed cells.

        The built-in row makers pass one on. Any other function could not, and a row that is never made
        cannot be marked as failed, so its source row is left out and counted in `left_out`. It is left out
        of all the builder's `parts`, so that two columns of one table stay side by side.
        """
        for part in parts:
            with suppress(TableReferenceError):  # raised later, when the part is resolved
                self.check(part)
        for use in self.uses:
            self._read_together.setdefault(use.source, []).extend(use.columns)
        self.uses.clear()
        self.left_out = {}
        if passes_them_on:
            self.keeps_failed = lambda name: name not in key

    def check(self, part: Part) -> bool:
        """Check the names in `part` without reading its rows. False if data gives some of them."""
        known = True
        for inner in syntax.walk(part):
            if isinstance(inner, OwnKey):
                self._own_key()
            elif isinstance(inner, Reference) and any(map(syntax.reads_self, inner.names)):
                known = False
            elif isinstance(inner, Reference):
                self._target(inner)
        return known

    def check_values(self, part: Part) -> None:
        """Check that written values can be compared with their columns, and that fixed lookups match."""
        for inner in syntax.walk(part):
            if not isinstance(inner, Reference) or inner.table is None or not inner.conditions:
                continue
            if not syntax.reads_self(inner):
                self.resolve(inner, FIRST)
            elif not any(syntax.reads_self(name) for name in inner.names):
                target = self._target(inner)
                for condition, head in zip(inner.conditions, target.heads, strict=True):
                    for operand in syntax.operands_of(condition):
                        if isinstance(operand, Literal):
                            target.operand(operand, head, is_bound=not isinstance(condition, Equal))

    def constant(self, part: Part, *, unwrap: bool = False) -> Any:
        """The value of a part that does not depend on a row.

        With `unwrap`, it is plain: one cell is its value, a Series a list, a dataframe a list of dicts.
        """
        if unwrap and isinstance(part, syntax.Items):
            return part.holding([self.constant(item, unwrap=True) for item in part.items])
        if syntax.varies(part):
            raise TableReferenceError("there is no current row, so self.index and self.key have no meaning")
        result = self.resolve(part, FIRST)
        if result.problems:
            raise TableReferenceError(result.problems[0].cause)
        (value,) = result.values(FIRST, self.delivery)
        one = result.one if isinstance(result, Same) else result
        if not unwrap or not isinstance(one, Selection):
            return value
        if not len(value):
            raise NoMatchError(f"{getattr(part, 'text', 'the reference')} matches no row")
        cells = {name: (value[name] if one.as_frame else value).tolist() for name in one.names}
        if one.as_frame and value.size > 1:
            return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
        return cells[one.names[0]] if len(value) > 1 else cells[one.names[0]][0]

    def resolve(self, part: Part, rows: Rows) -> Resolved:
        """The value of `part` for each of `rows`, which are positions in the instance being built."""
        count = len(rows)
        match part:
            case syntax.Value(value) | Literal(value):
                return Fixed(count, value)
            case Keyword("id" | "artifact_folder" as name):
                return resolved.Delivered(count, name)
            case Keyword(name):
                if name not in self.keywords:
                    raise TableReferenceError(f"~{name}~ has a meaning only in a builder")
                return Fixed(count, self.keywords[name])
            case syntax.Position(offset):
                self._own()
                return resolved.Numbers(rows + offset)
            case OwnKey():
                cells = [Cells(self._own(), name, rows) for name in self._own_key()]
                return cells[0] if len(cells) == 1 else Collection(count, cells)
            case syntax.Text(parts):
                return Joined(count, [self.resolve(inner, rows) for inner in parts])
            case syntax.Items(items, keys):
                return Collection(count, [self.resolve(item, rows) for item in items], keys)
        assert isinstance(part, Reference)
        if syntax.varies(part):
            return self._reference(part, rows)
        if part.text not in self._constants:
            outer, self.uses = self.uses, {}
            try:
                self._constants[part.text] = self._reference(part, FIRST), self.uses
            finally:
                self.uses = outer | self.uses
        one, uses = self._constants[part.text]
        self.uses |= uses
        if (problem := one.problems.get(0)) and not problem.is_inherited:
            raise NoMatchError(problem.cause)
        return Same(count, one)

    @property
    def delivery(self) -> CallPlace:
        return CallPlace(operation=self.keywords.get("id", "~id~"))

    def _own(self) -> Source:
        if self.own is None:
            raise TableReferenceError("self has a meaning only in the arguments of a column builder")
        return self.own

    def _own_key(self) -> list[str]:
        if not self._own().primary_key:
            raise TableReferenceError(
                "self.key needs a primary_key, and this table has none. Give one to the table that its rows "
                "come from, with ingest(..., primary_key=...), or in the index builder; or use self.index"
            )
        return self._own().primary_key

    def _name(self, part: Part) -> str:
        if isinstance(part, Literal):
            return part.text
        result = self.resolve(part, FIRST)
        column = result.column(self.delivery)
        if result.problems:
            raise TableReferenceError(result.problems[0].cause)
        return as_text(column.value(0))

    def _target(self, reference: Reference, given: Sequence[str] | None = None) -> _NamedReference:
        """`given` has the text of each of the reference's names, where that depends on the row."""
        names = iter(given or [self._name(name) for name in reference.names])
        if reference.table is None:
            source = self._own()
        else:
            try:
                source = self.find(next(names), next(names) if reference.instance else None)
            except NotFoundError as error:
                raise TableReferenceError(str(error)) from None
        whole = self.made_before if reference.table is None else source.names
        columns = [next(names) for _ in reference.columns] if reference.columns else list(whole)
        conditions = reference.conditions
        heads = [None if isinstance(c, OwnKey) or c.column is None else next(names) for c in conditions]
        key_columns = []
        if OwnKey() in conditions:
            key_columns = self._own_key()
            if source.primary_key and set(source.primary_key) <= set(key_columns):
                # The source may have a shorter key, as a chunk's document does.
                key_columns = [name for name in key_columns if name in source.names]
        read = list(dict.fromkeys([*columns, *filter(None, heads), *key_columns]))
        for name in read:
            source.require(name)
        by_position = any(not isinstance(c, OwnKey) and c.column is None for c in conditions)
        self.uses[Use(reference.text, source, tuple(read), reference.columns is None, by_position)] = None
        return _NamedReference(reference, source, list(dict.fromkeys(columns)), heads, key_columns)

    def _reference(self, reference: Reference, rows: Rows) -> Resolved:
        if not any(syntax.varies(name) for name in reference.names):
            return self._select(self._target(reference), rows)
        parts = [self.resolve(name, rows) for name in reference.names]
        texts = [[as_text(value) for value in part.column(self.delivery).values()] for part in parts]
        members: dict[tuple[str, ...], list[int]] = {}
        for at in range(len(rows)):
            if not any(at in part.problems for part in parts):
                members.setdefault(tuple(text[at % len(text)] for text in texts), []).append(at)
        cases = []
        for names, group in members.items():
            case: Resolved
            try:
                case = self._select(self._target(reference, names), rows[group])
            except TableReferenceError as error:  # the data named it, so only those rows fail
                case = Fixed(len(group), None)
                case.problems = dict.fromkeys(range(len(group)), Failure(f"{reference.text}: {error}"))
            cases.append((np.array(group, np.int64), case))
        return Switch(len(rows), parts, cases)

    def _select(self, target: _NamedReference, rows: Rows) -> Resolved:
        reference, source = target.reference, target.source
        tests, inner = self._tests(target, rows)
        matches = match(source, tests, len(rows))
        tested = list(dict.fromkeys(test.column for test in tests if test.column is not None))
        as_frame = not reference.columns or reference.braces
        is_lookup = not as_frame and tests and all(test.equal is not None for test in tests)
        result: Resolved
        if is_lookup and (any(test.column is None for test in tests) or source.is_unique(tested)):
            result = Cells(source, target.columns[0], matches.only(), inner)
        else:
            result = Selection(source, target.columns, matches, as_frame, inner)

        if self.left_out is not None and isinstance(result, Selection):
            selected = matches.rows(0)
            shown = [name for name in target.columns if result.as_frame and self.keeps_failed(name)]
            read = [*target.columns, *self._read_together.get(source, ())]
            hidden = [*(name for name in read if name not in shown), *tested]
            failed = [row for name in hidden for row in source.stored(name).failed]
            for name in shown:
                failures = {row: source.failure_of_reader(name, row) for row in source.stored(name).failed}
                result.failures[name] = failures
            if failed:
                kept = selected[~np.isin(selected, failed)]
                self.left_out[source.name] = len(set(failed)) if tested else len(selected) - len(kept)
                result.matches = Matches(kept, np.array([0]), np.array([len(kept)]))
            return result
        for name in target.columns:
            if name in source.growing:
                _check_earlier(target, name, result, matches, rows)
            else:
                _inherit(result, source, name, matches)
        if doubtful := [name for name in tested if source.stored(name).failed]:
            # A failed cell might have matched, so the selection cannot be trusted to be whole.
            wider = match(source, [test for test in tests if test.column not in doubtful], len(rows))
            for name in doubtful:
                _inherit(result, source, name, wider)
        if isinstance(result, Cells):
            for at in np.flatnonzero(result.rows < 0).tolist():
                if at not in result.problems:
                    wanted = ", ".join(test.wanted(at) for test in tests)
                    message = f'{reference.text}: table "{source.name}" has no row with {wanted}'
                    result.problems[at] = Failure(message)
        return result

    def _tests(self, target: _NamedReference, rows: Rows) -> tuple[list[RowTest], list[Resolved]]:
        """The reference's conditions, and the values nested in them."""
        source, inner = target.source, list[Resolved]()

        def bound(part: Part | None, head: str | None) -> Column | None:
            if part is None:
                return None
            if isinstance(part, Literal):
                return target.operand(part, head, is_bound=True)
            inner.append(self.resolve(part, rows))
            return inner[-1].column(self.delivery)

        def equal(head: str | None, cells: Resolved) -> RowTest:
            if not isinstance(cells, Cells):
                return RowTest(head, cells.column(self.delivery))
            operand = OWN_ROW if cells.is_key_of(source, head) else cells.column(self.delivery)
            is_own_key = cells.source is self.own and cells.names[0] in cells.source.primary_key
            return RowTest(head, operand, is_own_key=is_own_key)

        tests = []
        for condition, head in zip(target.reference.conditions, target.heads, strict=True):
            match condition:
                case OwnKey():
                    tests += [equal(name, Cells(self._own(), name, rows)) for name in target.key_columns]
                case Equal(_, Literal() as literal):
                    tests.append(RowTest(head, target.operand(literal, head, is_bound=False)))
                case Equal(_, value):
                    inner.append(self.resolve(value, rows))
                    tests.append(equal(head, inner[-1]))
                case syntax.Range(_, low, high):
                    tests.append(RowTest(head, None, bound(low, head), bound(high, head)))
        is_whole_key = {test.column for test in tests} == set(source.primary_key)
        if not (is_whole_key and all(test.equal is OWN_ROW for test in tests)):
            for at, test in enumerate(tests):
                if test.column and test.equal is OWN_ROW:
                    tests[at] = RowTest(test.column, source.column(test.column))
        return tests, inner


def _inherit(result: Resolved, source: Source, name: str, matches: Matches) -> None:
    if not (failed := source.stored(name).failed):
        return
    marked = source.kept(("failed", name), lambda: np.isin(positions(source.length), list(failed)))
    hits = matches.first_among(marked)
    failure_of = cache(lambda row: source.failure_of_reader(name, row))
    for at in np.flatnonzero(hits >= 0).tolist():
        result.problems.setdefault(at, failure_of(int(hits[at])))


def _check_earlier(target: _NamedReference, name: str, into: Resolved, matches: Matches, rows: Rows) -> None:
    reference, source = target.reference, target.source
    failed = source.growing[name].failed
    for at, row in enumerate(rows.tolist()):
        selected = matches.rows(at).tolist()
        if selected and selected[-1] >= row:
            rule = f'a builder can read its own column "{name}" only at earlier positions'
            raise TableReferenceError(f"{reference.text}: {rule}, as in [index::0:self.index]")
        if bad := [earlier for earlier in selected if earlier in failed]:
            # Quote the first cause, or each row's message would hold all those before it.
            first = failed[bad[0]] if failed[bad[0]].is_inherited else source.failure_of_reader(name, bad[0])
            into.problems.setdefault(at, first)
