"""Recognise the builders that differ from earlier ones only in names, or in the order of their choices."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from tablevault.builders.builder import Builder
from tablevault.builders.references.syntax import Literal, OwnKey, Reference, parse_value
from tablevault.engine.prepare import Past, Step
from tablevault.errors import TableReferenceError
from tablevault.formats import yaml_file
from tablevault.models.chat import LLMBuilder
from tablevault.store import calls
from tablevault.store.catalog import Catalog
from tablevault.store.instances import Instance
from tablevault.store.records import BuilderInfo, FormerName, WholeResult
from tablevault.values import tagged
from tablevault.values.lazy import pc
from tablevault.values.records import Record


def with_pasts(steps: Sequence[Step], previous: Instance | None, table_id: str, revision: int) -> list[Step]:
    """The steps, each with its former names. `revision` is that of the table's corrections."""
    if previous is None:
        return list(steps)
    renamed = _renamed(steps, previous, table_id)
    by_columns = {frozenset(each.columns): each for each in previous.info.builders}
    known = previous.info.columns
    found = [steps[0]]
    for step in steps[1:]:
        now = step.builder.columns
        before = renamed.get(step.builder.name)
        names = {}
        for new, old in zip(now, before.columns if before else now, strict=True):
            former = known[old].former_names if old in known else ()
            former += (FormerName(old, revision),) if old != new else ()
            names[new] = tuple(each for each in former if each.name != new)
        same = by_columns.get(frozenset(now))
        columns = (*before.former_columns, before.columns) if before else same.former_columns if same else ()
        past = Past(tuple(dict.fromkeys(each for each in columns if each != tuple(now))), names)
        found.append(step.but(past=past))
    return found


def with_recorded_choices(step: Step, catalog: Catalog, table_id: str) -> Step:
    """The step, in the pool that an earlier release gave it with its choices in some order."""
    spec = step.builder.spec
    if isinstance(spec, LLMBuilder) and spec.choices:
        for pool, choices in catalog.choices_used(table_id):
            builder = step.builder.but(spec=spec.as_recorded(choices) or spec)
            if builder.pool(table_id) == pool:
                return step.but(builder=builder)
    return step


def _renamed(steps: Sequence[Step], previous: Instance, table_id: str) -> dict[str, BuilderInfo]:
    """For each builder whose columns were renamed: what it was before. Only a one-to-one match counts."""
    now = {name for step in steps for name in step.builder.columns}
    known = previous.info.columns
    old = [each for each in previous.info.builders if not each.index and not now.issuperset(each.columns)]
    new = [step.builder for step in steps[1:] if not known.keys() >= set(step.builder.columns)]
    renamed: dict[str, BuilderInfo] = {}
    changes: dict[str, str] = {}

    def is_same(builder: Builder, was: BuilderInfo) -> bool:
        if len(was.columns) != len(builder.columns) or builder.pool(table_id, was.columns) != was.pool:
            return False
        file = yaml_file.parse(was.name, was.name, previous.text(f"builders/{was.name}.yaml"))
        then, today = file.fields | was.written_out, builder.file.fields
        names = changes | dict(zip(was.columns, builder.columns, strict=True))
        pairs = ((then.get(name), today.get(name)) for name in builder.spec.input_fields)
        return all(_with_new_names(a, names) == _with_new_names(b, {}) for a, b in pairs)

    # In the order that they run, since a builder's references change with the columns that it reads.
    for builder in new if old else ():
        matches = [each for each in old if is_same(builder, each)]
        if len(matches) != 1:
            continue
        (before,) = matches
        pairs = {a: b for a, b in zip(before.columns, builder.columns, strict=True) if a != b}
        rivals = [each for each in new if is_same(each, before)]
        is_clear = len(rivals) == 1 and now.isdisjoint(pairs) and known.keys().isdisjoint(pairs.values())
        if is_clear and not _selects_a_field(previous, before, {*pairs, *pairs.values()}):
            renamed[builder.name] = before
            changes |= pairs
    return renamed


def _with_new_names(value: Any, changes: dict[str, str]) -> Any:
    """A builder's field in a form to compare, with the table's own columns under their new names."""
    if isinstance(value, dict):
        return {key: _with_new_names(item, changes) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_new_names(item, changes) for item in value]
    if isinstance(value, str):
        with suppress(TableReferenceError):
            return _meaning(parse_value(value), changes)
    return value


def _meaning(part: Any, changes: dict[str, str]) -> Any:
    """Parsed text without its spelling, since a new name may need quotes where the old one did not."""

    def new_name(column: Any) -> Any:
        return Literal(changes.get(column.text, column.text)) if isinstance(column, Literal) else column

    if isinstance(part, Literal):
        return part.text
    if isinstance(part, tuple):
        return [_meaning(each, changes) for each in part]
    if isinstance(part, Reference):
        part = part.but(text="")
        if part.table is None:
            conditions = tuple(
                each if isinstance(each, OwnKey) else each.but(column=new_name(each.column))
                for each in part.conditions
            )
            columns = part.columns and tuple(map(new_name, part.columns))
            part = part.but(columns=columns, conditions=conditions)
    if isinstance(part, Record):
        return type(part), [_meaning(each, changes) for each in msgspec.structs.astuple(part)]
    return part


def _selects_a_field(previous: Instance, builder: BuilderInfo, names: set[str]) -> bool:
    """Whether one of the names picks its value out of a result, so that another name means another cell."""
    origins = previous.origins(builder)
    for segment, rows in origins.rows_by_segment().items():
        values = calls.read_calls(previous.layout.segment(segment), origins.number[rows], ["value"])["value"]
        for text in values.filter(pc.starts_with(values, "{")).unique().to_pylist():
            if builder.return_type in ("dataframe", "generator"):
                if not WholeResult.decode(text.encode()).unnamed:
                    return True
            elif type(result := tagged.decode(text.encode())) is dict and not names.isdisjoint(result):
                return True
    return False
