"""Find what a score measures against, before any call: gold labels, or authors' verdicts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from tablevault.builders.references import syntax
from tablevault.builders.references.resolved import CallPlace, Cells
from tablevault.engine.prepare import Step, computed_columns, renames_in
from tablevault.engine.run import Run
from tablevault.errors import ArgumentError, FieldError, TableReferenceError, counted, suggest, warn
from tablevault.models.chat import LLMBuilder
from tablevault.provenance.keys import sample_of, unbroken_start
from tablevault.provenance.sources import edge_of
from tablevault.provenance.verdicts import Verdicts, placed
from tablevault.store.corrections import standing_corrections
from tablevault.values.column import Rows, positions
from tablevault.values.records import Mutable
from tablevault.values.text import as_text, shorten

SHORTEST_QUOTED = 16
"""A shorter text may stand in a prompt by chance."""
_FEWEST_UNASKED = 10
"""Fewer verdicts than this may lie at the start of the sample by accident."""


class Truth(Mutable):
    gold: str | Mapping[str, str] | None
    sample: int | None
    seed: int
    cells: dict[str, dict[int, Any]] = msgspec.field(default_factory=lambda: defaultdict(dict))
    """The expected values, by column and row."""
    is_random: bool = True
    """The rows stand for the whole table."""
    has_confirmations: bool = False
    left_out: int = 0
    notes: list[str] = []
    sources: list[str | None] = []
    """The instances that `gold` read."""

    @property
    def rows(self) -> Rows:
        return np.array(sorted({row for cells in self.cells.values() for row in cells}), np.int64)

    def find(self, run: Run) -> Rows:
        """The rows to score. The first call, once the run has its rows, fills in the expected values."""
        if not self.cells:
            if self.gold is None:
                _read_verdicts(run, self)
            else:
                _read_gold(run, self, self.gold)
        return self.rows

    def leave_out_examples(self, run: Run) -> int:
        """After the run: a row whose answer the model is shown proves nothing. Gives their number."""
        before = len(self.rows)
        for step in run.steps[1:]:
            for column in self.cells.keys() & step.builder.columns:
                for row in _shown_rows(run, step, list(self.cells[column])):
                    del self.cells[column][row]
        self.cells = {column: cells for column, cells in self.cells.items() if cells}
        if not self.cells:
            raise ArgumentError("every row to score is one of the prompt's own examples; check some others")
        if count := before - len(self.rows):
            self.notes.append(f"Left out: {counted(count, 'row')} that the prompt shows as examples")
        return count

    def warn(self, run: Run, text: str) -> None:
        self.notes.append(text)
        warn(f"{run.table.name}: {text}")


def _read_gold(run: Run, truth: Truth, gold: str | Mapping[str, str]) -> None:
    own = run.instance.source()
    rows = positions(own.length) if truth.sample is None else sample_of(own, truth.sample, truth.seed)
    for column, reference in _by_column(run, gold).items():
        step = next(step for step in run.steps if column in step.builder.columns)
        resolver = run.resolver(step, own)
        try:
            part = syntax.parse_value(step.row.written_out(reference) if step.row else reference)
            resolved = resolver.resolve(part, rows)
        except (TableReferenceError, FieldError) as error:
            raise TableReferenceError(f"gold: {error}") from None
        if not isinstance(resolved, Cells) or not syntax.varies(part):
            wanted = 'a reference to one cell for each row, such as "<<bank.label[self.key]>>"'
            raise ArgumentError(f"gold must be {wanted}, not {shorten(reference)}")
        truth.sources += [edge_of(None, "gold", each).instance_id for each in resolver.uses]
        values = resolved.column(CallPlace()).values()
        labels = zip(rows.tolist(), values, strict=True)
        truth.cells[column] = {row: value for row, value in labels if as_text(value).strip()}
        _match_choices(run, step, column, truth)
    truth.left_out = len(rows) - len(truth.rows)
    if not len(truth.rows):
        why = f"none of the {len(rows):,} rows has a gold label"
        raise ArgumentError(f"{why}, so there is nothing to score against")
    if truth.left_out:
        truth.notes.append(f"Left out: {counted(truth.left_out, 'row')} with no gold label")


def _by_column(run: Run, gold: str | Mapping[str, str]) -> Mapping[str, str]:
    computed = [name for step in run.steps[1:] for name in step.builder.columns]
    if isinstance(gold, str):
        labelled = [name for step in run.steps[1:] if _choices(step) for name in step.builder.columns]
        if len(clear := labelled or computed) != 1:
            example = f'{{"{(clear or ["COLUMN"])[0]}": {gold!r}}}'
            message = f"say which column the gold labels are for, as in gold={example}."
            raise ArgumentError(message + suggest("", computed)).advising("gold")
        return {clear[0]: gold}
    if not isinstance(gold, Mapping) or not gold:
        wanted = "a reference, or a dict of them by column"
        raise ArgumentError(f"gold takes {wanted}, not {shorten(gold)}. Ingest the labels first")
    for name in gold:
        if name not in computed:
            hint = suggest(name, computed)
            raise ArgumentError(f'gold: "{run.table.name}" has no computed column "{name}".{hint}')
    return gold


def _choices(step: Step) -> list[Any]:
    return list(getattr(step.builder.spec, "choices", None) or ())


def loosely(value: Any) -> str:
    """A label without what people type differently: case, spaces, and the .0 of a whole number."""
    whole = int(value) if type(value) is float and value.is_integer() else value
    return "".join(as_text(whole).casefold().split())


def _match_choices(run: Run, step: Step, column: str, truth: Truth) -> None:
    """Match each gold label to a choice, however it is spelt, and report those that match none."""
    if not (choices := _choices(step)):
        return
    spelt: dict[str, list[Any]] = defaultdict(list)
    for choice in choices:
        spelt[loosely(choice)].append(choice)
    cells, respelt, unknown = truth.cells[column], [], []
    for row, value in cells.items():
        near = spelt.get(loosely(value), [])
        if len(near) == 1:
            cells[row] = near[0]
            if value != near[0]:
                respelt.append(f"{shorten(value)} as {shorten(near[0])}")
        elif not any(type(value) is type(choice) and value == choice for choice in near):
            unknown.append(shorten(value))
    for examples, outcome in (
        (respelt, "differed from a choice only in case, spaces or type, and counted as it:"),
        (unknown, "matched no choice, and so counted as wrong, such as"),
    ):
        if examples:
            truth.warn(run, f'{counted(len(examples), "gold label")} of "{column}" {outcome} {examples[0]}')


def _read_verdicts(run: Run, truth: Truth) -> None:
    """Lapsed ones are left out. The table's computed cells are being scored, so they make none lapse."""
    own, sample, seed = run.instance.source(), truth.sample, truth.seed
    computed, renames = computed_columns(run.steps), renames_in(run.steps)
    standing = standing_corrections(run.caller.layout, run.table, run.job.corrections, renames)
    if not (given := [each for each in standing if each.column in computed]):
        why = f'table "{run.table.name}" has no corrections of computed cells to score against'
        raise ArgumentError(f"{why}; add some with correct or confirm, or pass gold")
    truth.has_confirmations = any(each.confirmed for each in given)
    scored = {(run.table.id, name) for name in computed | {each.old for each in renames}}
    judged = (tuple(c for c in each.judged if (c.table_id, c.column) not in scored) for each in given)
    given = [each.but(judged=cells) for each, cells in zip(given, judged, strict=True)]
    for step in run.steps[1:]:
        cases = list(placed(given, step.builder.columns, own))
        applied = run.check_verdicts(step, [use for _, use in step.uses], own, cases, Verdicts())
        truth.cells |= {name: dict(sorted(cells.items())) for name, cells in applied.cells.items() if cells}
    if not truth.cells:
        why = f'every correction of "{run.table.name}" has lapsed or lost its row'
        raise ArgumentError(f"{why}, so there is nothing to score against")
    order = sample_of(own, sample, seed).tolist()
    starts = {name: unbroken_start(order, cells) for name, cells in truth.cells.items()}
    if sample is None:
        fewest = min(_FEWEST_UNASKED, own.length)
        truth.is_random = all(len(starts[name]) == len(due) >= fewest for name, due in truth.cells.items())
        return
    starts = {name: start for name, start in starts.items() if start}
    truth.cells = {name: {row: truth.cells[name][row] for row in start} for name, start in starts.items()}
    if not truth.cells:
        raise ArgumentError(
            f"the first row of the sample, {shorten(own.key(order[0]))}, is neither confirmed nor corrected. "
            f"Check the rows of preview(sample={sample}, seed={seed}) in their order, or leave sample out"
        ).advising("sample", "seed")
    if (checked := min(map(len, truth.cells.values()))) < len(order):
        why = f"row {shorten(own.key(order[checked]))} is not checked yet"
        truth.notes.append(f"Only the first {checked:,} rows of the sample count, since {why}")


def model_texts(run: Run, step: Step, chosen: list[int]) -> tuple[list[str], list[list[str]], list[str]]:
    """What a chat model reads: each row's prompt, each row's own cells, and the text that all rows get."""
    rows, at = np.array(chosen, np.int64), positions(len(chosen))
    resolver, own, shared = run.resolver(step, run.instance.source()), [], list[str]()
    texts = (each.part for each in step.builder.inputs if each.name in LLMBuilder.text_fields)
    for part in (piece for text in texts for piece in syntax.pieces(text)):
        if syntax.varies(part):
            own.append([text.strip() for text in resolver.resolve(part, rows).texts(at, CallPlace())])
        else:
            shared += resolver.resolve(part, rows).texts(at[:1], CallPlace())
    prompts = resolver.resolve(step.builder.inputs[0].part, rows).texts(at, CallPlace())
    return list(prompts), [[each[row] for each in own] for row in at], shared


def _shown_rows(run: Run, step: Step, rows: list[int]) -> Iterator[int]:
    """The rows whose own text is in a model's examples, or in the text that all rows get."""
    if not isinstance(spec := step.builder.spec, LLMBuilder):
        return
    prompts, own, shared = model_texts(run, step, rows)
    inputs = {each.input.strip() for each in spec.examples or ()}
    shown = "\n".join([*inputs, *shared])
    for row, prompt, cells in zip(rows, prompts, own, strict=True):
        longest = max(cells, key=len, default="")
        is_quoted = len(longest) >= SHORTEST_QUOTED and all(each in shown for each in cells)
        if is_quoted or {longest, prompt.strip()} & inputs:
            yield row
