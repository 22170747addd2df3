"""Run a job's builders in order, and gather what they make into an instance."""

from dataclasses import replace

from tablevault.builders.copy_type import CopyBuilder
from tablevault.builders.references import syntax
from tablevault.engine import checkpoint
from tablevault.engine.control import HaltedRun
from tablevault.engine.corrections import AppliedCorrections, count_lapsed, placed, report_orphans
from tablevault.engine.instance import Made
from tablevault.engine.prepare import Step
from tablevault.engine.progress import Demand
from tablevault.engine.run import Run
from tablevault.engine.steps.copying import copy_cells
from tablevault.engine.steps.index import run_index
from tablevault.engine.steps.ingesting import note_encodings_read
from tablevault.engine.steps.rowwise import run_rowwise
from tablevault.engine.steps.sequential import run_sequential
from tablevault.engine.steps.whole import fail_cells, run_whole
from tablevault.engine.turns import end_turn
from tablevault.store.notes import Note, NoteKind, lapse_note
from tablevault.store.records import Edge, InstanceInfo, Tally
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
    order = run.steps[0].builder.spec.column_order
    run.instance.arrange(
        [*(name for name in run.info.builders[0].columns if name not in order), *order],
        {n: f for s in run.steps for n, f in s.past.names.items()},
    )
    if not run.mode.ignores_corrections:
        for note in report_orphans(
            run.corrections.standing, run.previous.info if run.previous else None, run.info.columns
        ):
            run.instance.note(note)
    if run.previous and (by_hand := run.previous.info.by_hand):
        text = f"changes by hand belonged to {run.previous.info.id} only: {'; '.join(by_hand)}"
        run.instance.note(Note(NoteKind.RUN, text))
    checkpoint.start(run)
    return run.info


def run_step(run: Run, step: Step) -> None:
    builder, applied = step.builder, AppliedCorrections()
    if not builder.is_index and not step.reads_own_rows:
        own = run.instance.source()
        cases = placed(run.corrections.standing, builder.columns, own)
        run.corrections.check(builder, [use for _, use in step.uses], own, cases, applied)
    fixed = [run.edge(builder, *use) for use in builder.field_uses]
    signature = _signature(run, step, applied)
    if _link(run, step, signature, [*fixed, *applied.edges]):
        lapsed = applied.lapsed
    else:
        made = _make(run, step, applied)
        made.edges += fixed
        info = checkpoint.builder_info(run, step)
        is_repeatable = made.repeatable and not any(column.failed for column in made.columns.values())
        info = info.but(
            pool_size=run.caller.records.pool_size(info.pool), signature=signature if is_repeatable else None
        )
        run.instance.add(info, made)
        lapsed = count_lapsed(made.marks)
    if builder.is_index and run.previous:
        run.instance.follow_keys(run.previous.info)
    if lapsed:
        run.instance.note(lapse_note(builder.name, lapsed))


def _make(run: Run, step: Step, applied: AppliedCorrections) -> Made:
    if step.builder.is_index:
        return run_index(run, step)
    if copied := copy_cells(run, step, applied):
        made = copied
    elif step.builder.is_whole:
        made = run_whole(run, step, run.resolver(step, run.instance.source()))
    else:
        made = (run_sequential if step.reads_own_rows else run_rowwise)(run, step, applied)
    note_encodings_read(run, step.builder, made.origins)
    applied.apply(made, run.workspace.objects)
    fail_cells(run, step, made, run.instance.source().key)
    return made


def _signature(run: Run, step: Step, applied: AppliedCorrections) -> str | None:
    """A hash of all that a builder's cells follow from, or None if that is not known before it runs."""
    builder = step.builder
    is_pure = builder.query or (builder.code and builder.code.pure)
    is_corrected = any(each.column in builder.columns for each in run.corrections.standing)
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
    made = run.instance.columns
    return hashing.digest(
        [
            builder.pool(run.table.id),
            plain(list(builder.spec.inputs().items())),
            [[word, step.keywords.get(word)] for word in sorted(words)],
            [[edge.reference, list(edge.columns.items()), edge.primary_key] for edge in edges],
            [builder.columns, sorted(builder.spec.dtypes.items()), builder.spec.primary_key],
            [run.info.rows, [[name, made[name].digest] for name in run.info.primary_key]],
            applied.summary(),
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
    columns = [previous.column_info(name) for name in before.columns]
    if not previous.link_into(run.workspace.objects, columns, [before]):
        return False
    if builder.is_index:
        run.instance.set_rows(previous.info.rows, previous.info.primary_key)
    elif isinstance(builder.spec, CopyBuilder) and not before.segments:
        run.progress.demands[builder.name] = Demand(cost=0.0)
    else:
        count = (
            1
            if builder.is_whole
            else run.info.rows - min(column.corrected + column.confirmed for column in columns)
        )
        if builder.when or before.cascade:
            count = int((previous.origins(before).segment >= 0).sum())
        count = min(count, len(run.mode.choose_rows(run))) if run.mode.choose_rows else count
        run.progress.follow(lambda: Tally(reused=count, total=count, builder=builder.name))
        run.progress.demands[builder.name] = Demand(reuse=count, predicted=columns[0].predicted, cost=0.0)
    info = checkpoint.builder_info(run, step).but(
        columns=before.columns,
        pool_size=before.pool_size,
        signature=signature,
        calls=before.calls,
        segments=before.segments,
        more_segments=before.more_segments,
        blocks=before.blocks,
        trace=before.trace,
        source_rows=before.source_rows,
        cascade=before.cascade,
    )
    run.instance.add_stored(info, columns, [*(run.edge(builder, *use) for use in step.uses), *edges])
    for note in previous.info.typed_notes:
        if note.kind in (NoteKind.CELLS, NoteKind.LEFT_OUT) and note.builder == before.name:
            run.instance.note(replace(note, builder=builder.name))
    return True
