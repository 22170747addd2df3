"""Run a job's builders in order, and gather what they make into an instance."""

from dataclasses import replace

import msgspec

from tablevault.builders.builder import Builder
from tablevault.builders.references import syntax
from tablevault.builders.selecting_types import CopyBuilder
from tablevault.engine import checkpoint
from tablevault.engine.calls.provider_batches import cancel_earlier_batches
from tablevault.engine.cascade.running import CascadeRun
from tablevault.engine.control import HaltedRun
from tablevault.engine.prepare import Step
from tablevault.engine.progress import Demand
from tablevault.engine.run import Run
from tablevault.engine.steps.ask import Asking
from tablevault.engine.steps.assemble import assemble
from tablevault.engine.steps.classify import classify
from tablevault.engine.steps.copying import copy_cells
from tablevault.engine.steps.index import run_index
from tablevault.engine.steps.ingesting import has_same_files, note_encodings_read
from tablevault.engine.steps.sequential import run_sequential
from tablevault.engine.steps.whole import fail_cells, run_whole
from tablevault.engine.turns import end_turn
from tablevault.provenance.verdicts import Verdicts, correct_given_cells, placed, report_orphans
from tablevault.store.building import Made
from tablevault.store.instances import Instance
from tablevault.store.notes import Note, NoteKind, lapse_note
from tablevault.store.records import CORRECTIONS_FIELD, BuilderInfo, Edge, InstanceInfo, Tally
from tablevault.values import hashing
from tablevault.values.plain import plain


def execute(run: Run) -> InstanceInfo:
    """Raises `HaltedRun` if the run ends early."""
    checkpoint.start(run)
    for step in run.steps:
        if run.control.reason:
            raise HaltedRun
        checkpoint.save(run)
        run_step(run, step)
        run.progress.finish_builder(step.builder.name)
        if step.builder.is_index:
            rows = len(run.mode.choose_rows(run)) if run.mode.choose_rows else run.info.rows
            later = (each.builder for each in run.steps[1:] if not isinstance(each.builder.spec, CopyBuilder))
            run.progress.expect({each.name: 1 if each.is_whole else rows for each in later})
        if step is not run.steps[-1]:  # the last one's calls are published with the commit
            end_turn(run)
    _arrange(run)
    if not run.mode.ignores_corrections:
        for note in report_orphans(
            run.corrections, run.previous.info if run.previous else None, run.info.columns
        ):
            run.instance.note(note)
    if run.previous and (by_hand := run.previous.info.by_hand):
        text = f"changes by hand belonged to {run.previous.info.id} only: {'; '.join(by_hand)}"
        run.instance.note(Note(NoteKind.RUN, text))
    checkpoint.start(run)
    return run.info


def _arrange(run: Run) -> None:
    """Once all columns are made: put them in order, and give them their former names."""
    asked = run.steps[0].builder.spec.column_order
    order = [*(name for name in run.info.builders[0].columns if name not in asked), *asked]
    place = {name: number for number, name in enumerate(order)}
    former = {name: names for step in run.steps for name, names in step.past.names.items()}
    schema = sorted(run.info.schema, key=lambda column: place.get(column.name, len(place)))
    run.instance.update(schema=tuple(each.but(former_names=former.get(each.name, ())) for each in schema))


def run_step(run: Run, step: Step) -> None:
    builder, instance, verdicts = step.builder, run.instance, Verdicts()
    if not builder.is_index and not step.reads_own_rows:
        cases = placed(run.corrections, builder.columns, own := instance.source())
        run.check_verdicts(step, [use for _, use in step.uses], own, cases, verdicts)

    def edges() -> list[Edge]:
        judged = ((CORRECTIONS_FIELD, use) for use in verdicts.looked_at)
        return [run.edge(builder, *use) for use in (*builder.field_uses, *judged)]

    signature = _signature(run, step, verdicts)
    if not _link(run, step, signature, edges()):
        made = _make(run, step, verdicts)
        made.edges += edges()
        note_encodings_read(run, builder, made.origins)
        instance.add(checkpoint.builder_info(run, step), made)
        if builder.is_index:
            verdicts = correct_given_cells(instance, run.corrections, builder.spec.dtypes)
        else:
            verdicts.lay_over(instance)
        has_failed = any(run.info.columns[name].failed for name in made.columns)
        if has_failed and made.is_whole and not run.mode.dry:
            fail_cells(run, step, list(made.columns))
        instance.info = instance.info.with_builder(
            builder.name,
            pool_size=run.caller.records.pool_size(builder.pool(run.table.id)),
            signature=signature if made.repeatable and not has_failed else None,
        )
    if builder.is_index and run.previous:
        _remember_former_keys(run, run.previous.info)
    if verdicts.lapsed:
        instance.note(lapse_note(builder.name, verdicts.lapsed))


def _remember_former_keys(run: Run, previous: InstanceInfo) -> None:
    """The calls of the earlier instances in which the key had other types are still reused."""
    if previous.primary_key == (key := run.info.primary_key):
        then, now = ([each.columns[name].type for name in key] for each in (previous, run.info))
        former = (*(previous.former_keys or ()), *([previous.id] if then != now else []))
        run.instance.update(former_keys=former or msgspec.UNSET)


def _make(run: Run, step: Step, verdicts: Verdicts) -> Made:
    if step.builder.is_index:
        return run_index(run, step)
    if copied := copy_cells(run, step, verdicts):
        return copied
    if step.builder.is_whole:
        return run_whole(run, step, run.resolver(step, run.instance.source()))
    return (run_sequential if step.reads_own_rows else _run_rowwise)(run, step, verdicts)


def _run_rowwise(run: Run, step: Step, verdicts: Verdicts) -> Made:
    """For a builder that makes one call for each row, or for each batch of rows."""
    if run.mode.is_execution:
        cancel_earlier_batches(run.caller, step, run.progress)
    classified = classify(run, step, verdicts)
    asking = (CascadeRun if step.builder.cascade else Asking)(run, step, classified, verdicts)
    dispatcher = asking.ask()
    return assemble(run, step, classified, asking, dispatcher)


def _signature(run: Run, step: Step, verdicts: Verdicts) -> str | None:
    """A hash of all that a builder's cells follow from, or None if that is not known before it runs."""
    builder = step.builder
    is_pure = builder.query or (builder.code and (builder.code.pure or builder.code.reads_files))
    is_corrected = any(each.column in builder.columns for each in run.corrections)
    if (
        not step.uses_are_all
        or (builder.cache == "never" and not is_pure)
        or builder.spec.keep_old
        or run.instance.carried
    ):
        return None
    if is_corrected and (builder.is_index or step.reads_own_rows):
        return None
    parts = [part for each in builder.row_references for part in syntax.walk(each.part)]
    in_lookups = [
        inner for part in parts if isinstance(part, syntax.Reference) for inner in syntax.walk(part)
    ]
    words = builder.keywords - ({"id"} if syntax.Keyword("id") not in in_lookups else set())
    edges = [run.edge(builder, *use) for use in step.uses]
    made = run.info.columns
    return hashing.digest(
        [
            builder.pool(run.table.id),
            plain(list(builder.spec.inputs().items())),
            [[word, step.keywords.get(word)] for word in sorted(words)],
            [[edge.reference, list(edge.columns.items()), edge.primary_key] for edge in edges],
            [builder.columns, sorted(builder.spec.dtypes.items()), builder.spec.primary_key],
            [run.info.rows, [[name, made[name].digest] for name in run.info.primary_key]],
            verdicts.summary(),
            *([builder.own_packages.digest] if builder.own_packages else []),
            *([["when", builder.spec.when]] if builder.when else []),
            *([plain(builder.cascade.options.model_dump())] if builder.cascade else []),
            *(["converted"] if builder.spec.result_converter() else []),
        ]
    )


def _link(run: Run, step: Step, signature: str | None, edges: list[Edge]) -> bool:
    """Take the previous instance's columns as they are, if running the builder would give the same."""
    builder, previous = step.builder, run.previous
    if not signature or not previous or run.job.options.force_execute or run.table.has_side_effects:
        return False
    if previous.info.unjoined:  # another vault's answers may come first
        return False
    before = next((each for each in previous.info.builders if each.signature == signature), None)
    if before is None or (builder.cache != "never" and run.caller.records.has_newer(builder, before)):
        return False
    if (
        builder.code
        and builder.code.reads_files
        and not (builder.is_index and has_same_files(run, builder, previous.info))
    ):
        return False
    edges = [*(run.edge(builder, *use) for use in step.uses), *edges]
    if not run.instance.carry(before, checkpoint.builder_facts(run, step), edges):
        return False
    if not builder.is_index:
        _count_as_reused(run, builder, previous, before)
    for note in previous.info.typed_notes:
        if note.kind in (NoteKind.CELLS, NoteKind.LEFT_OUT) and note.builder == before.name:
            run.instance.note(replace(note, builder=builder.name))
    return True


def _count_as_reused(run: Run, builder: Builder, previous: Instance, before: BuilderInfo) -> None:
    columns = [previous.column_info(name) for name in before.columns]
    if isinstance(builder.spec, CopyBuilder) and not before.segments:
        count = 0
    elif builder.when or before.cascade:
        count = int((previous.origins(before).segment >= 0).sum())
    else:
        count = (
            1
            if builder.is_whole
            else run.info.rows - min(each.corrected + each.confirmed for each in columns)
        )
    count = min(count, len(run.mode.choose_rows(run))) if run.mode.choose_rows else count
    run.progress.follow(lambda: Tally(reused=count, total=count, builder=builder.name))
    run.progress.demands[builder.name] = Demand(reuse=count, predicted=columns[0].predicted, cost=0.0)
