"""`improve`: search for better examples and instructions for a model's column, and write them as a draft."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import accumulate, chain, zip_longest
from types import SimpleNamespace
from typing import Any

import pandas as pd

from tablevault.builders.references.syntax import escape, escape_all
from tablevault.engine.run import Mode
from tablevault.errors import ArgumentError, NotFoundError, ProcessError, TableVaultWarning, suggest
from tablevault.formats import yaml_file
from tablevault.models.answers import Example, read_examples, valid_examples
from tablevault.models.chat import LLMBuilder
from tablevault.provenance.keys import check_sample, sample_of, unbroken_start
from tablevault.store import names, tables
from tablevault.store.lookup import find_instance, find_table, version_meant
from tablevault.store.records import DraftInfo
from tablevault.store.unfinished import Job
from tablevault.values.column import positions
from tablevault.values.text import as_text
from tablevault.writes.build.model_recipes import llm
from tablevault.writes.external import Write
from tablevault.writes.ingest.ingest import ingest
from tablevault.writes.protocol import Writes
from tablevault.writes.running.jobs import make_options
from tablevault.writes.running.score import Score, compared, scored_cells
from tablevault.writes.running.trials import TrialRuns
from tablevault.writes.running.truth import SHORTEST_QUOTED, Truth, model_texts

_FEWEST, _MOST = 10, 200  # rows in each of the three parts
_FEW, _MANY, _MOST_CHARACTERS = 16, 32, 16_000  # of a set of examples, which every call pays for
_REWRITES, _ROWS_SHOWN = 8, 8  # the teacher's tries, and the rows that it is shown in each
_QUOTE = 30  # so many characters of a row are a quote of it
_PLAIN_START = re.compile(r"(?s)((?:[^\n{<~]*(?:\n|$))*)(.*)")  # the lines before any reference, and the rest

Fields = dict[str, Any]
Cell = dict[str, Any]


class Improving(Writes):
    def improve(
        self,
        table_name: str,
        column: str,
        *,
        gold: str | None = None,
        version: str = "improved",
        teacher: str | Mapping[str, Any] | None = None,
        seed: int = 0,
        max_cost: float | None = None,
    ) -> Score:
        """Write a draft of `version` in which a model's column has examples, chosen from the checked rows.

        The truth is `gold`, or else the corrections and confirmations. `teacher` is a model, or a dict of
        `llm`'s fields, that rewrites the instructions too. Gives the draft's score against the current
        version, on rows that the search never saw. It promotes nothing, and a rerun reuses its calls.
        """
        current, version = version_meant(self._store, table_name, None), names.check_version(version)
        shots = names.check_table_name(f"{names.slug(table_name)}_{names.slug(column)}_{version}")
        check_sample(None, seed)
        with suppress(NotFoundError):
            taken = find_instance(self._store, find_table(self._store, shots))
            if not {"input", "output"} <= taken.info.columns.keys():
                raise ArgumentError(f'the examples would replace the table "{shots}"; name another version')
        if teacher and not find_spec("gepa"):
            raise ArgumentError('teacher needs gepa. In a clone of TableVault, run: pip install ".[improve]"')
        runs = TrialRuns(self._actor, table_name, make_options(on_error="continue", max_cost=max_cost))
        search = _Search(runs, current, column, Truth(None if gold is None else {column: gold}, None, seed))
        if version == current or any(f"<<{shots}>>" in each for each in search.job.builders.values()):
            raise ArgumentError(f'the current version of "{table_name}" would change; name another version')
        fields = _rewritten(search, teacher, seed) if teacher else search.fields
        examples = search.best_examples(fields)
        ours = replace(search.score(search.job_with(fields, examples)), version=version)
        score, about = compared(ours, search.score(search.job)), f"{column}, improved from {current}"
        if examples:
            frame = pd.DataFrame([each["key_cells"] | each["example"] for each in examples])
            frame.attrs["instance_ids"] = search.sources  # so that forget follows the rows here
            write = Write(frame, shots, version_meant(self._store, shots, None), about, search.key, {}, None)
            with warnings.catch_warnings(action="ignore", category=TableVaultWarning):  # that most rows go
                ingest(self._actor, write, "replace", None, None, None, {})
            fields = fields | {"examples": f"<<{shots}>>"}
        with self._operate("create_instance", None, table=table_name, description=about) as operation:
            table, builders = operation.lock_draft(table_name, version), search.job_with(fields).builders
            draft = DraftInfo(version=version, description=about, **operation.stamp())
            with operation.commit() as transaction:
                tables.save_draft(transaction, operation.workspace, table, draft, builders)
        note = f'The draft has {len(examples)} examples, in "{shots}"' if examples else "No examples helped"
        return replace(score, computed=runs.computed, notes=(*search.truth.notes, *score.notes, note))


class _Search:
    """Tries other fields for a column's builder, each in a trial run on the vault as it was at the start."""

    def __init__(self, runs: TrialRuns, current: str, column: str, truth: Truth) -> None:
        """Read the builders and the truth, and split the rows. No call is made."""
        self.runs, self.column, self.truth = runs, column, truth
        with runs.run(current, Mode(choose_rows=lambda run: positions(0))) as run:
            chats = [each for each in run.steps if isinstance(each.builder.spec, LLMBuilder)]
            made = {name: each.builder for each in chats for name in each.builder.columns}
            if column not in made:
                hint = suggest(column, made)
                raise ArgumentError(f'llm makes no column "{column}" in "{runs.table}".{hint}')
            truth.find(run)
            own, expected = run.instance.source(), truth.cells.get(column, {})
            orders = [sample_of(own, None, each).tolist() for each in (truth.seed, 0)]
        if len(expected) < 3 * _FEWEST:
            raise ArgumentError(
                f'improve needs {3 * _FEWEST} checked rows of "{column}", and has {len(expected)}. '
                f"Confirm or correct the rows of preview(sample={3 * _FEWEST}), or give more gold labels"
            )
        # A row that was picked for a mistake flatters any change, so the report takes the random ones.
        random = {row for order in orders for row in unbroken_start(order, expected)}
        truth.is_random = truth.gold is not None or len(random) >= _FEWEST
        fair = random if truth.gold is None and truth.is_random else expected
        rows, size = [row for row in orders[0] if row in expected], min(len(expected) // 3, _MOST)
        self.unseen = [row for row in rows if row in fair][-size:]
        rows = [row for row in rows if row not in self.unseen]
        self.choose_on, self.pool = rows[:size], rows[size : size + _MOST]
        self.job, self.steps, self.builder = run.job, run.steps, made[column]
        self.fields = dict(yaml_file.parse(column, column, run.job.builders[self.builder.name]).fields)
        self.key = [] if {"input", "output"} & set(own.primary_key) else list(own.primary_key)
        self.sources = [run.job.previous, *truth.sources, *(edge.instance_id for edge in run.info.lineage)]

    def job_with(self, fields: Fields, examples: Sequence[Cell] = ()) -> Job:
        """A changed builder keeps no earlier answers, or the change would reach no row."""
        fields = dict(fields)
        if examples:
            fields["examples"] = escape_all([each["example"] for each in examples])
        if fields == self.fields:
            return self.job
        fields.pop("keep_answers", None)
        return self.job.but(builders={**self.job.builders, self.builder.name: yaml_file.builder_text(fields)})

    def _truth_of(self, rows: list[int]) -> Truth:
        cells = {row: self.truth.cells[self.column][row] for row in rows}
        return self.truth.but(cells={self.column: cells}, left_out=0, notes=[])

    def score(self, job: Job) -> Score:
        return self.runs.score(job.version, self._truth_of(self.unseen), job)

    def ask(self, job: Job, rows: list[int], column: str | None = None) -> list[Cell]:
        """As `Score.cells`, each with its row's own `texts`, `key_cells`, and the row as an `example`."""
        needs, builders, truth = {self.column}, dict(job.builders), self._truth_of(rows)
        for step in reversed(self.steps[1:]):
            if needs.isdisjoint(step.builder.columns):  # the search need not pay for this builder
                del builders[step.builder.name]
            else:
                needs |= step.needs
        mode = Mode(choose_rows=truth.find, ignores_corrections=True)
        with self.runs.run(job.version, mode, job.but(builders=builders)) as run:
            step = next(each for each in run.steps if self.column in each.builder.columns)
            own = run.instance.source()
            cells = scored_cells(run, column or self.column, rows, truth.cells[self.column])
            prompts, texts, _ = model_texts(run, step, rows)
            for row, cell, prompt, own_texts in zip(rows, cells, prompts, texts, strict=True):
                answer = {name: own.column(name).value(row) for name in step.builder.columns}
                output = answer | {self.column: cell["expected"]} if len(answer) > 1 else cell["expected"]
                cell.update(texts=own_texts, example={"input": prompt, "output": output})
                cell["key_cells"] = {name: own.column(name).value(row) for name in self.key}
            return cells

    def best_examples(self, fields: Fields) -> list[Cell]:
        """None, a few in the sample's order, or many with the model's mistakes first. A tie takes fewer."""
        spec, usable = self.builder.spec, []
        assert isinstance(spec, LLMBuilder)
        if spec.files:  # an example holds only text
            return []
        for each in self.ask(self.job_with(fields), self.pool):
            with suppress(ValueError):  # such as a label that is none of the choices
                valid_examples([Example(**read_examples([each["example"]])[0])], spec._form)
                usable.append(each)

        def right(examples: list[Cell]) -> int:
            return sum(each["agrees"] for each in self.ask(self.job_with(fields, examples), self.choose_on))

        mistakes_first = sorted(usable, key=lambda each: each["agrees"])
        return max([], _in_turns(usable, _FEW), _in_turns(mistakes_first, _MANY), key=right)


def _in_turns(cells: list[Cell], count: int) -> list[Cell]:
    """Take from each label in turn. The first turn comes last, as a model leans to the last examples."""
    by_label = defaultdict(list)
    for each in cells:
        by_label[as_text(each["expected"])].append(each)
    taken = list(filter(None, chain(*zip_longest(*by_label.values()))))[:count]
    lengths = accumulate(len(each["example"]["input"]) for each in taken)
    return taken[: sum(each <= _MOST_CHARACTERS for each in lengths)][::-1]


def _rewritten(search: _Search, teacher: str | Mapping[str, Any], seed: int) -> Fields:
    """The fields with the teacher's best instructions, in `system`, in place of each text's plain start."""
    from gepa.api import optimize
    from gepa.core.adapter import EvaluationBatch

    system, system_rest = _PLAIN_START.findall(search.fields.get("system") or "")[0]
    question, rest = _PLAIN_START.findall(search.fields["prompt"])[0]
    first, errors, shown = f"{system}\n\n{question}".strip(), list[Exception](), set[str]()
    settings: Any = teacher if isinstance(teacher, Mapping) else {"model": teacher}

    def fields_for(text: str) -> Fields:
        """Instructions that quote a row are passed over, since `forget` could not take the row out."""
        parts = {text[at : at + _QUOTE] for at in range(len(text) - _QUOTE + 1)}
        if text == first or any(row in text or any(each in row for each in parts) for row in shown):
            return search.fields
        new_system = f"{_as_is(text)}\n\n{system_rest}".strip()
        return search.fields | {"system": new_system, "prompt": rest or question}

    def evaluate(batch: list[int], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        cells = search.ask(search.job_with(fields_for(candidate["system"])), batch)
        return EvaluationBatch(cells, [float(each["agrees"]) for each in cells], cells)

    def feedback(candidate: Any, batch: Any, components: Any) -> Any:
        shown.update(text for each in batch.outputs for text in each["texts"] if len(text) >= SHORTEST_QUOTED)
        pairs = ((each["example"], each["got"]) for each in batch.outputs)
        rows = [{"Input": due["input"], "Answer": got, "Right": due["output"]} for due, got in pairs]
        return {"system": rows}

    def reflect(prompt: Any) -> str:
        """One more column of a trial, so that the call is recorded, reused and capped like any other."""
        try:
            recipe, name = llm(_as_is(f"{prompt}\n\nQuote no input."), **settings), "teacher-of-improve"
            text = yaml_file.builder_text({**recipe.fields, "changed_columns": [name]})
            job = search.job.but(builders={**search.job.builders, name: text})
            (cell,) = search.ask(job, search.choose_on[:1], name)
            if cell["error"]:
                raise ProcessError(f"the teacher failed: {cell['error']}")
        except Exception as error:  # gepa would log it, and go on
            errors.append(error)
            raise
        return str(cell["got"])

    result: Any = optimize(
        {"system": first},
        search.pool,
        search.choose_on,
        SimpleNamespace(evaluate=evaluate, make_reflective_dataset=feedback, propose_new_texts=None),
        reflection_lm=reflect,
        reflection_minibatch_size=_ROWS_SHOWN,
        stop_callbacks=lambda state: bool(errors) or state.i + 1 >= _REWRITES,
        logger=SimpleNamespace(log=lambda message: None),
        seed=seed,
    )
    if errors:
        raise errors[0]
    return fields_for(result.best_candidate["system"])


def _as_is(text: str) -> str:
    return escape(text).replace("{", "\\{")
