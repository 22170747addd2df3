"""Refuse builders that would pay for wrong cells. It is done once the rows are known, before any call."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from tablevault.builders.builder import Input, located
from tablevault.builders.references import syntax
from tablevault.builders.references.resolve import Use
from tablevault.builders.references.source import Source
from tablevault.engine.run import BuilderRun
from tablevault.errors import FieldError, TableReferenceError
from tablevault.formats import yaml_file
from tablevault.models.embedding import EmbeddingBuilder
from tablevault.provenance.sources import instance_of
from tablevault.values.column import positions
from tablevault.values.keys import find_rows
from tablevault.values.text import shorten

_PLACEHOLDER = re.compile(r"(?<!\\)\{\{?\s*([^\W\d][\w.]+)\s*\}")
_SAYS_NO = ("no", "n", "false", "0")


def refuse_mistakes(run: BuilderRun) -> None:
    builder = run.builder
    for given in builder.row_references:
        uses = {use.reference: use for field, use in run.step.uses if field == given.field}
        references = (part for part in syntax.walk(given.part) if isinstance(part, syntax.Reference))
        read = [(each, uses[each.text]) for each in references if each.text in uses]
        with located(builder.file, *given.place):
            for reference, use in read:
                _check_position(run.instance.source(), reference, use.source)
            if given.place[0] in builder.spec.text_fields:
                _check_text(run, given, read)
            for reference, use in read:
                if given is builder.when and reference is given.part:
                    _check_when(run, use)
                elif reference is given.part and given.place[0] not in builder.spec.text_fields:
                    _check_shape(run, reference, use)


def _check_position(own: Source, reference: syntax.Reference, source: Source) -> None:
    """After a filter or a sort, a position is another row's in the source."""
    key = source.primary_key
    if not (reference.table and key and {*key} <= {*own.primary_key}):
        return
    match reference.conditions:
        case [syntax.Equal(None, syntax.Position())]:
            rows, mine = positions(min(own.length, source.length)), [own.stored(name) for name in key]
            pairs = zip(mine, source.key_columns, strict=True)
            if all((same := a.identity(rows)) and same == b.identity(rows) for a, b in pairs):
                return
            if (find_rows(source.key_columns, [each.take(rows) for each in mine]) != rows).any():
                harm = f"{reference.text} would give rows the cells of others"
                why = f'"{source.name}" has its rows in other positions'
                right = f"{reference.text.rpartition('[')[0]}[self.key]>>"
                raise TableReferenceError(f"{harm}, as {why}. For this row's cell, write {right}")


def _check_shape(run: BuilderRun, reference: syntax.Reference, use: Use) -> None:
    """A source's new key makes a Series of what was one value, and a function may not notice."""
    heads = (each.column for each in reference.conditions if isinstance(each, syntax.Equal))
    tested = {each.text for each in heads if isinstance(each, syntax.Literal)}
    tested.update(run.info.primary_key if syntax.OwnKey() in reference.conditions else ())
    key, is_one = use.source.primary_key, len(reference.columns or ()) == 1 and not reference.braces
    if not (run.previous and key and is_one) or {*key} <= tested or run.job.options.force_execute:
        return
    for edge in run.previous.info.lineage:
        is_same = (edge.builder, edge.reference) == (run.builder.name, reference.text)
        if is_same and edge.primary_key and {*edge.primary_key} <= tested:
            raise TableReferenceError(
                f'the key of "{use.source.name}" is now ({", ".join(key)}), so {reference.text} would give a '
                "Series, and no longer one value. Build this table again with that key, or put the earlier "
                "key back. To take the Series, pass force_execute=True"
            )


def _check_text(run: BuilderRun, given: Input, read: Sequence[tuple[syntax.Reference, Use]]) -> None:
    builder, own = run.builder, run.instance.source()
    is_constant = own.length > 1 and not any(syntax.varies(each.part) for each in builder.inputs)
    row_sources = [use.source for _, use in run.steps[0].uses if use.source.length > 1]
    for reference, use in read:
        source, name = use.source, use.columns[0]
        if isinstance(builder.spec, EmbeddingBuilder) and name in source.artifact_columns:
            message = f"{reference.text} is a file, and only its path would be embedded; embed its text"
            raise FieldError(message)
        has_own_key = own.primary_key and source.primary_key == own.primary_key
        has_own_rows = has_own_key and source.length == own.length
        is_own_source = reference.table is None or source in row_sources or has_own_rows
        if is_constant and is_own_source and not reference.conditions:
            row = "self.key" if reference.table and own.primary_key else "index"
            hint = f"For this row's cell, write {reference.text[:-2]}[{row}]>>"
            raise FieldError(f"{reference.text} would put all rows into every {given.name}. {hint}")
    as_written = yaml_file.parse(builder.name, builder.name, run.job.builders[builder.name]).fields
    if not (is_constant and run.step.row and builder.spec.shorthand_fields):
        return
    text = re.sub(r"<<.*?>>", "", str(as_written.get(given.name)))
    for name in set(re.findall(r"\$(\w+)", text)).intersection(run.step.row.names):
        raise FieldError(f"${name} would be sent as it is. For this row's cell, write {{{name}}}")
    if found := _PLACEHOLDER.search(text):
        hint = f"This row has {', '.join(run.step.row.names)}. For a brace that is text, write \\{{"
        raise FieldError(f'every row would get the same {given.name}, as "{found[1]}" is no column. {hint}')


def _check_when(run: BuilderRun, use: Use) -> None:
    """Labels are never false. Cells that this run is still to make are checked when they are read."""
    name, source = use.columns[0], instance_of(use.source)
    if source:
        maker = source.info.maker(name)
        settings = maker.settings if maker else {}
    else:
        settings = next((each.builder.settings() for each in run.steps if name in each.builder.columns), {})
    if (choices := settings.get("choices")) and all(choices):
        raise _never_false(choices)
    if source and "string" in (info := source.column_info(name)).type:
        for cells in source.stored(info.name).slices():
            if not pa.types.is_nested(cells.array.type):
                refuse_words_for_no(cells.array.unique().to_pylist())


def refuse_words_for_no(values: Iterable[Any]) -> None:
    for value in values:
        if type(value) is str and value.strip(" .\n").lower() in _SAYS_NO:
            raise _never_false([value])


def _never_false(labels: Sequence[Any]) -> FieldError:
    why = f"when would let every row through, as text such as {shorten(labels[-1])} is not false."
    other_way = f"filter the rows with where=\"COLUMN != '{labels[-1]}'\""
    return FieldError(f"{why} Give that column choices: [true, false], or {other_way}", "when")
