"""Run a job's builders in order, and gather what they make into an instance."""

import msgspec

from tablevault.builders.earlier_releases import misread_by_query
from tablevault.builders.outside import outside_reads
from tablevault.builders.references import syntax
from tablevault.builders.types import CopyBuilder
from tablevault.engine import checkpoint
from tablevault.engine.calls.provider_batches import cancel_earlier_batches
from tablevault.engine.cascade.running import CascadeRun
from tablevault.engine.mistakes import refuse_mistakes
from tablevault.engine.run import BuilderRun, Demand, Run
from tablevault.engine.steps.ask import Asking, fail_cells
from tablevault.engine.steps.assemble import assemble
from tablevault.engine.steps.copying import copy_cells
from tablevault.engine.steps.index import run_index
from tablevault.engine.steps.ingesting import has_same_files, note_encodings_read
from tablevault.engine.steps.sequential import run_sequential
from tablevault.engine.steps.whole import run_whole
from tablevault.engine.turns import end_turn
from tablevault.provenance.sources import instance_of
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
        run.control.raise_if_halted()
        checkpoint.save(run)
        run_step(BuilderRun.of(run, step))
        run.progress.finish_builder(step.builder.name)
        if step.builder.is_index:
            _look_ahead(run)
        if step is not run.steps[-1]:  # the last one's calls are published with the commit
            end_turn(run)
    _arrange(run)
    previous = run.previous.info if run.previous else None
    if not run.mode.ignores_corrections:
        report_orphans(run.corrections, previous, run.instance)
    if previous and previous.by_hand and not run.info.by_hand:
        text = f"changes by hand belonged to {previous.id} only: {'; '.join(previous.by_hand)}"
        run.instance.note(Note(NoteKind.RUN, text))
    checkpoint.start(run)
    return run.info


def _look_ahead(run: Run) -> None:
    """Once the rows are known: refuse what would go wrong later, and count the calls to come."""
    given, steps = run.job.options.checks, run.steps[1:]
    if steps and (checks := run.table.checks if given is None else given):
        from tablevault.reads.checks import try_checks

        specs = {name: each.builder.spec for each in steps for name in each.builder.columns}
        coming = {name: spec.typed_column(name) for name, spec in specs.items()}
        try_checks(run.records.store, checks, run.instance.source(), coming)
    for step in steps:
        refuse_mistakes(BuilderRun.of(run, step))
    rows = run.info.rows if (chosen := run.chosen_rows()) is None else len(chosen)
    later = (step.builder for step in steps if not isinstance(step.builder.spec, CopyBuilder))
    run.progress.expected = {each.name: 1 if each.is_whole else rows for each in later}


def _arrange(run: Run) -> None:
    """Once all columns are made: put them in order, and give them their former names."""
    asked = run.steps[0].builder.spec.column_order
    order = [*(name for name in run.info.builders[0].columns if name not in asked), *asked]
    place = {name: number for number, name in enumerate(order)}
    former = {name: names for step in run.steps for name, names in step.past.names.items()}
    schema = sorted(run.info.schema, key=lambda column: place.get(column.name, len(place)))
    run.instance.update(schema=tuple(each.but(former_names=former.get(each.name, ())) for each in schema))


def run_step(run: BuilderRun) -> None:
    step, builder, instance, verdicts = run.step, run.builder, run.instance, Verdicts()
    if not builder.is_index and not step.reads_own_rows:
        cases = placed(run.corrections, builder.columns, own := instance.source())
        run.check_verdicts(step, [use for _, use in step.uses], own, cases, verdicts)

    def edges() -> list[Edge]:
        judged = ((CORRECTIONS_FIELD, use) for use in verdicts.looked_at)
        return run.edges([*builder.field_uses, *judged])

    signature = _signature(run, verdicts)
    if not (_keep_rows(run) or _link(run, signature, edges())):
        made = _make(run, verdicts)
        made.edges += edges()
        note_encodings_read(run, made.origins)
        if not made.repeatable and (reads := outside_reads(made.origins, run.workspace.segment_path)):
            made.facts["outside"] = hashing.digest(sorted([each.arguments, each.digest] for each in reads))
        instance.add(checkpoint.builder_info(run), made)
        if builder.is_index:
            verdicts = correct_given_cells(instance, run.corrections, builder.spec.dtypes)
        else:
            verdicts.lay_over(instance)
        has_failed = any(run.info.columns[name].failed for name in made.columns)
        if has_failed and made.is_whole and not run.mode.dry:
            failed = {row: why for name in made.columns for row, why in instance.stored(name).failed.items()}
            fail_cells(run, failed)
        signature = signature if made.repeatable and not has_failed else None
        pool_size = run.records.pool_size(run.pool)
        instance.info = instance.info.with_builder(builder.name, pool_size=pool_size, signature=signature)
    if builder.is_index and run.previous and run.previous.info.primary_key == (key := run.info.primary_key):
        # The calls of the earlier instances in which the key had other types are still reused.
        previous = run.previous.info
        then, now = ([each.columns[name].type for name in key] for each in (previous, run.info))
        former = (*(previous.former_keys or ()), *([previous.id] if then != now else []))
        instance.update(former_keys=former or msgspec.UNSET)
    if verdicts.lapsed:
        instance.note(lapse_note(builder.name, verdicts.lapsed))


def _make(run: BuilderRun, verdicts: Verdicts) -> Made:
    if run.builder.is_index:
        return run_index(run)
    if copied := copy_cells(run, verdicts):
        return copied
    if run.builder.is_whole:
        return run_whole(run, run.resolver(run.step, run.instance.source()))
    if run.step.reads_own_rows:
        return run_sequential(run, verdicts)
    if run.mode.is_execution:
        cancel_earlier_batches(run)
    asking = (CascadeRun if run.builder.cascade else Asking)(run, verdicts)
    return assemble(run, asking, asking.ask())


def _signature(run: BuilderRun, verdicts: Verdicts) -> str | None:
    """A hash of all that a builder's cells follow from, or None if that is not known before it runs."""
    builder, step = run.builder, run.step
    is_pure = builder.query or (builder.code and (builder.code.pure or builder.code.reads_files))
    is_corrected = any(each.column in builder.columns for each in run.corrections)
    may_differ = (builder.cache == "never" and not is_pure) or builder.spec.keep_old or run.instance.carried
    if may_differ or not step.uses_are_all:
        return None
    if is_corrected and (builder.is_index or step.reads_own_rows):
        return None
    parts = [part for each in builder.row_references for part in syntax.walk(each.part)]
    references = (part for part in parts if isinstance(part, syntax.Reference))
    in_lookups = [inner for each in references for inner in syntax.walk(each)]
    words = builder.keywords - ({"id"} if syntax.Keyword("id") not in in_lookups else set())
    edges = run.edges(step.uses)
    artifacts_read = (use.source.artifact_columns.intersection(use.columns) for _, use in step.uses)
    facts = [
        run.pool,
        plain(list(builder.spec.inputs().items())),
        [[word, step.keywords.get(word)] for word in sorted(words)],
        [[edge.reference, list(edge.columns.items()), edge.primary_key] for edge in edges],
        [builder.columns, sorted(builder.spec.dtypes.items()), builder.spec.primary_key],
        [run.info.rows, [[name, run.info.columns[name].digest] for name in run.info.primary_key]],
        verdicts.summary(),
        *([builder.own_packages.digest] if builder.own_packages else []),
        *([["when", builder.spec.when]] if builder.when else []),
        *([plain(builder.cascade.options.model_dump())] if builder.cascade else []),
        *(code.info.fingerprint for code, _ in builder.helpers),
        *(["kept"] if builder.spec.keep_answers else []),
        *(["files sent"] if builder.spec.file_field and any(artifacts_read) else []),
        *(["converted"] if builder.spec.result_converter() else []),
    ]
    return hashing.digest(facts)


def _link(run: BuilderRun, signature: str | None, edges: list[Edge]) -> bool:
    """Take the previous instance's columns as they are, if running the builder would give the same."""
    builder, previous = run.builder, run.previous
    if not signature or not previous or run.job.options.force_execute or run.table.has_side_effects:
        return False
    if previous.info.unjoined:  # another vault's answers may come first
        return False
    before = next((each for each in previous.info.builders if each.signature == signature), None)
    if before is None or (builder.cache != "never" and run.records.has_newer(builder, before)):
        return False
    if builder.code and builder.code.reads_files and not has_same_files(run, previous.info):
        return False
    sources = filter(None, (instance_of(use.source) for _, use in run.step.uses))
    if any(misread_by_query(before, source) for source in sources):
        return False
    edges = run.edges(run.step.uses) + edges
    if not run.instance.carry(before, checkpoint.builder_facts(run), edges):
        return False
    if not builder.is_index:
        _count_as_reused(run, previous, before)
    for note in previous.info.typed_notes:
        if note.kind in (NoteKind.CELLS, NoteKind.LEFT_OUT) and note.builder == before.name:
            run.instance.note(note.but(builder=builder.name))
    return True


def _keep_rows(run: BuilderRun) -> bool:
    """With `keep_answers`, an index builder's rows stay as they are, with the lineage that they have."""
    builder, previous = run.builder, run.previous
    before = previous.info.index if previous and builder.is_index and builder.spec.keep_answers else None
    if previous is None or before is None or run.job.options.force_execute or not previous.info.keeps_rows:
        return False
    text = run.job.builders[builder.name]
    if before.pool != run.pool or previous.builder_texts().get(builder.name) != text:
        return False
    edges = [edge for edge in previous.info.lineage if edge.builder == before.name]
    run.instance.update(by_hand=previous.info.by_hand)
    return run.instance.carry(before, checkpoint.builder_facts(run), edges)


def _count_as_reused(run: BuilderRun, previous: Instance, before: BuilderInfo) -> None:
    builder, columns = run.builder, [previous.column_info(name) for name in before.columns]
    if isinstance(builder.spec, CopyBuilder) and not before.segments:
        count = 0
    elif builder.when or before.cascade:
        count = int((previous.origins(before).segment >= 0).sum())
    elif builder.is_whole:
        count = 1
    else:
        count = run.info.rows - min(each.corrected + each.confirmed for each in columns)
    count = count if (chosen := run.chosen_rows()) is None else min(count, len(chosen))
    run.progress.follow(lambda: Tally(reused=count, total=count, builder=builder.name))
    run.progress.demands[builder.name] = Demand(reuse=count, predicted=columns[0].predicted, cost=0.0)
