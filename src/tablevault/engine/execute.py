"""Run a job's builders in order, and gather what they make into an instance."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import metadata

from tablevault.engine import checkpoint
from tablevault.engine.control import HaltedRun
from tablevault.engine.corrections import AppliedCorrections, judge, placed
from tablevault.engine.prepare import Step
from tablevault.engine.run import Demand, Made, Run
from tablevault.engine.steps.index import run_index
from tablevault.engine.steps.rowwise import run_rowwise
from tablevault.engine.steps.sequential import run_sequential
from tablevault.engine.steps.whole import fail_cells, run_whole
from tablevault.references import syntax
from tablevault.store.calls import put_origins
from tablevault.store.columns import Marked, put_column
from tablevault.store.objects import Objects
from tablevault.store.records import BuilderInfo, ColumnInfo, Edge, InstanceInfo, Tally
from tablevault.text.wording import counted
from tablevault.values import hashing
from tablevault.values.plain import plain

DISTRIBUTION = "tablevault-engine"


def execute(run: Run) -> InstanceInfo:
    """Raises `HaltedRun` if the run ends early."""
    for step in run.steps:
        if run.control.reason:
            raise HaltedRun
        checkpoint.save(run)
        run_step(run, step)
        run.finished, run.current = run.tally(), Tally
    if run.previous and run.previous.info.by_hand:
        run.note(
            f"changes by hand belonged to {run.previous.info.id} only: {'; '.join(run.previous.info.by_hand)}"
        )
    run.info = run.info.but(packages=package_versions(run.steps))
    checkpoint.save(run)
    return run.info


def run_step(run: Run, step: Step) -> None:
    builder, applied = step.builder, AppliedCorrections()
    if not builder.is_index and not step.reads_own_rows:
        own = run.own_source()
        judge(run, builder, [use for _, use in step.uses], own, placed(run, builder.columns, own), applied)
    fixed = [run.edge(builder, *use) for use in builder.field_uses]
    signature = _signature(run, step, applied)
    if not _link(run, step, signature, [*fixed, *applied.edges]):
        if builder.is_index:
            made = run_index(run, step)
        else:
            if builder.is_whole:
                made = run_whole(run, step, run.resolver(step, run.own_source()))
            else:
                made = (run_sequential if step.reads_own_rows else run_rowwise)(run, step, applied)
            applied.apply(made)
            fail_cells(run, step, made, run.own_source().key)
        made.edges += fixed
        info = checkpoint.builder_info(run, step)
        is_sound = made.repeatable and not any(column.failed for column in made.columns.values())
        info = info.but(pool_size=run.pool_size(info.pool), signature=signature if is_sound else None)
        run.info = add_made(
            run.workspace.objects, run.info, info, made, run.previous.info.columns if run.previous else {}
        )
        for name, column in made.columns.items():
            run.remember(name, column)
        applied.marks = made.marks
    if lapsed := sum(mark.state == "lapsed" for marks in applied.marks.values() for mark in marks.values()):
        run.note(f"{builder.name}: {counted(lapsed, 'correction')} lapsed, as a judged cell changed")


def add_made(
    objects: Objects, info: InstanceInfo, builder: BuilderInfo, made: Made, like: Mapping[str, ColumnInfo]
) -> InstanceInfo:
    """Store what a builder made, as part of an instance."""
    columns = []
    for name, column in made.columns.items():
        twin = made.stored.get(name)
        twin = twin if twin and twin.digest == column.digest else like.get(name)
        columns.append(put_column(objects, name, Marked(column, made.marks.get(name, {})), twin))
    builder = builder.but(
        columns=tuple(made.columns), calls=put_origins(objects, made.origins), segments=made.origins.used()
    )
    info = info.but(sources=(*info.sources, made.watched)) if made.watched else info
    return _with_builder(info, builder, columns, made.edges)


def _with_builder(
    info: InstanceInfo, builder: BuilderInfo, columns: Sequence[ColumnInfo], edges: Iterable[Edge]
) -> InstanceInfo:
    return info.but(
        schema=(*info.schema, *(column.but(builder=builder.name) for column in columns)),
        builders=(*info.builders, builder),
        lineage=(*info.lineage, *{repr(edge): edge for edge in edges}.values()),
    )


def _signature(run: Run, step: Step, applied: AppliedCorrections) -> str | None:
    """A hash of all that a builder's cells follow from, or None if that is not known before it runs."""
    builder = step.builder
    is_pure = builder.code and builder.code.pure
    is_corrected = any(each.column in builder.columns for each in run.corrections)
    if (
        not step.uses_are_all
        or (builder.cache == "never" and not is_pure)
        or builder.spec.keep_old
        or run.carried
    ):
        return None
    if is_corrected and (builder.is_index or step.reads_own_rows):
        return None
    parts = [part for each in builder.inputs for part in syntax.walk(each.part)]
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
            applied.summary(),
        ]
    )


def _link(run: Run, step: Step, signature: str | None, edges: list[Edge]) -> bool:
    """Take the previous instance's columns as they are, if running the builder would give the same."""
    builder, previous = step.builder, run.previous
    if not signature or not previous or run.job.options.force_execute or run.table.has_side_effects:
        return False
    before = next((each for each in previous.info.builders if each.signature == signature), None)
    if before is None or (builder.cache != "never" and before.pool_size != run.pool_size(before.pool)):
        return False
    columns = [previous.column_info(name) for name in before.columns]
    if not previous.link_into(run.workspace.objects, columns, [before]):
        return False
    if builder.is_index:
        run.info = run.info.but(rows=previous.info.rows, primary_key=previous.info.primary_key)
    else:
        count = 1 if builder.is_whole else run.info.rows - min(column.corrected for column in columns)
        count = min(count, len(run.choose_rows(run))) if run.choose_rows else count
        run.current = lambda: Tally(reused=count, total=count, builder=builder.name)
        run.demands[builder.name] = Demand(reuse=count, cost=0.0)
    info = checkpoint.builder_info(run, step).but(
        columns=before.columns,
        pool_size=before.pool_size,
        signature=signature,
        calls=before.calls,
        segments=before.segments,
    )
    run.info = _with_builder(
        run.info, info, columns, [*(run.edge(builder, *use) for use in step.uses), *edges]
    )
    for note in previous.info.notes:
        if note.startswith(f"{before.name}: ") and "lapsed" not in note:
            run.note(note)
    return True


def package_versions(steps: Sequence[Step]) -> dict[str, str]:
    """Of Python, TableVault, and what the builders' code imports. They are recorded, and count in no key."""
    imports = {name for step in steps if step.builder.code for name in step.builder.code.imports} - {
        "tablevault"
    }
    imports |= {type(step.builder.spec).__module__.partition(".")[0] for step in steps} - {"tablevault"}
    versions = [_version(name) for name in (DISTRIBUTION, *sorted(imports))]
    return {"python": platform.python_version(), **dict(filter(None, versions))}


@cache
def _version(name: str) -> tuple[str, str] | None:
    try:
        return name, metadata.version(name)
    except metadata.PackageNotFoundError:  # looking through every package is slow, so it comes second
        return next(
            ((each, metadata.version(each)) for each in metadata.packages_distributions().get(name, ())), None
        )
