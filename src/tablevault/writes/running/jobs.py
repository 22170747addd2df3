"""Gather what a run needs, as of one moment, and check it."""

import math
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib import metadata
from numbers import Real
from os.path import normpath
from typing import cast

import msgspec

from tablevault.builders.builder import Builder
from tablevault.builders.folders import read_builders, read_modules
from tablevault.builders.python.capture.sources import is_installed
from tablevault.builders.references.syntax import escape
from tablevault.builders.spec import Setup
from tablevault.builders.types import ColumnBuilder
from tablevault.engine.calls.budget import Budget
from tablevault.engine.calls.dispatch import Parent
from tablevault.engine.calls.on_record import Caller, CallRecords
from tablevault.engine.calls.step_log import step_pools
from tablevault.engine.control import Control
from tablevault.engine.executors.base import EXECUTORS, executor_class
from tablevault.engine.prepare import Step, computed_columns, in_order, load_functions, load_steps, renames_in
from tablevault.engine.renames import with_pasts, with_recorded_choices
from tablevault.engine.run import Mode, NewInstance, Run, RunProgress
from tablevault.errors import ArgumentError, BudgetError, NotFoundError, TableVaultError, suggest
from tablevault.formats import yaml_file
from tablevault.provenance.actor import PLANNING, Actor, ResourceKey
from tablevault.provenance.sources import Inputs, PlannedTables, row_columns
from tablevault.reads.api import reread
from tablevault.reads.metadata import metadata_frame
from tablevault.store import names, tables
from tablevault.store.column_writer import put_slices
from tablevault.store.corrections import standing_corrections
from tablevault.store.ending import is_running, recover
from tablevault.store.erase import POOLS
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.lookup import last_instance, previous_instance, take_snapshot
from tablevault.store.parts import column_objects
from tablevault.store.records import ColumnInfo, InstanceInfo, Lock, TableInfo
from tablevault.store.store import Store
from tablevault.store.unfinished import Job, OnError, Options, metadata_file
from tablevault.store.workspace import Workspace
from tablevault.values.column import Frame
from tablevault.values.records import Record
from tablevault.writes.checking import given_checks
from tablevault.writes.drafts import require_draft
from tablevault.writes.protocol import Operation, ancestors

_EXECUTION = Mode()


class Request(Record, frozen=True):
    """What to execute. With no `builders`, the version's draft, or else its latest instance's builders."""

    table: str
    version: str
    options: Options = msgspec.field(default_factory=Options)
    kind: str = "execute_instance"
    """The public method. `refresh` uses no draft; only `execute_instance` commits what has not changed."""
    builders: Mapping[str, str] | None = None
    modules: Mapping[str, str] = {}
    """Modules to use, and to save with the instance."""
    description: str = ""
    working_directory: str | None = None
    new_table_id: str | None = None
    """Make the table, with this id, if there is none of that name."""
    mode: str = "replace"
    """Of an ingest. One that adds rows waits its turn behind other ingests, however long they take."""


def make_options(
    force_execute: bool = False,
    on_error: str = "fail",
    max_cost: float | None = None,
    executor: str | None = None,
    checks: names.Names = None,
    skip_checks: str | None = None,
) -> Options:
    if on_error not in (modes := ("fail", "pause", "continue")):
        hint = suggest(on_error, modes)
        raise ArgumentError(f"on_error is fail, pause or continue, not {on_error!r}.{hint}")
    if executor is not None:
        if executor not in list(EXECUTORS):
            raise ArgumentError(f'executor is None, "processes" or "ray", not {executor!r}')
        executor_class(executor)
    options = Options(force_execute=bool(force_execute), on_error=cast(OnError, on_error), executor=executor)
    return options.but(max_cost=check_cap(max_cost), **given_checks(checks, skip_checks))


def check_cap(max_cost: object) -> float | None:
    if max_cost is None:
        return None
    if isinstance(max_cost, bool) or not isinstance(max_cost, Real) or not 0 <= float(max_cost) < math.inf:
        raise ArgumentError(f"max_cost is USD, from 0 up, not {max_cost!r}")
    return float(max_cost)


def make_job(actor: Actor, request: Request, table: TableInfo) -> Job:
    from tablevault.builders.python.capture.function import current_copies

    store, version = actor.store, names.check_version(request.version)
    recover(store)  # a dead operation's calls can be reused only once its journals are sealed
    with store.commit_lock():
        snapshot = take_snapshot(store)
        same = last_instance(store, table, version)
        previous = previous_instance(store, table, version)
        directory = store.layout.stored_path(request.working_directory or os.getcwd())
        origin, description, draft = None, request.description, None
        if request.builders is not None:
            builders = dict(request.builders)
        elif request.kind != "refresh" and (draft := tables.read_draft(store.layout, table, version)):
            require_draft(store, table, version, external=False)
            builders = read_builders(tables.draft_builders(store.layout, table, version), table.name)
            origin, description = draft.origin, draft.description
        elif same and (builders := same.builder_texts()):
            origin, builders = same.info.id, _with_moved_sources(same, builders)
            if same.info.working_directory:
                directory = store.layout.stored_path(same.locate(same.info.working_directory))
        else:
            from_outside = "was written from outside, so it has no builders"
            has = from_outside if same else "has no draft and no instance"
            known = {*store.catalog.versions(table.id), *tables.draft_versions(store.layout, table)}
            raise NotFoundError(
                f'version "{version}" of table "{table.name}" {has}; open a draft with create_instance.'
                f"{suggest(version, sorted(known - {version}))}"
            ).advising(create_instance=table.name)
        job = Job(
            table_id=table.id,
            table=table.name,
            version=version,
            author=actor.author,
            builders=builders,
            modules={**read_modules(store.layout.code), **request.modules},
            snapshot=snapshot,
            corrections=next((each.corrections for each in snapshot.tables if each.id == table.id), 0),
            working_directory=directory,
            previous=previous.info.id if previous else None,
            options=request.options,
            description=description,
            origin=origin,
            from_draft=draft is not None
            or (request.kind == "build" and is_drafted(store, table, version, builders)),
            only_if_changed=request.kind != "execute_instance",
            new_modules=tuple(request.modules),
        )
    stored = {name: text for name, text in job.modules.items() if name not in request.modules}
    copies = current_copies(stored, builders.values(), store.layout.working_directory(directory))
    return job.but(modules={**job.modules, **copies}, new_modules=(*job.new_modules, *copies))


def _with_moved_sources(instance: Instance, builders: dict[str, str]) -> dict[str, str]:
    """An instance's builders, with the new path of each file that has moved along with the vault."""
    for source in instance.info.sources:
        is_outside = os.path.isabs(source.path) or source.path in (instance.info.outside or {})
        if is_outside and (now := instance.locate(source.path)) != source.path and os.path.exists(now):
            fields = yaml_file.parse(source.builder, source.builder, builders[source.builder]).fields
            arguments = fields.get("arguments")
            if not isinstance(arguments, dict):
                continue
            for name, value in arguments.items():
                if isinstance(value, str) and normpath(value) == normpath(escape(source.path)):
                    moved = {**fields, "arguments": {**arguments, name: escape(now)}}
                    builders = {**builders, source.builder: yaml_file.builder_text(moved)}
    return builders


def is_drafted(store: Store, table: TableInfo, version: str, builders: Mapping[str, str]) -> bool:
    """Whether the draft holds just these builders, so that executing them uses it up."""
    with suppress(TableVaultError):
        folder = tables.draft_builders(store.layout, table, version)
        return read_builders(folder, table.name) == builders
    return False


def open_run(
    actor: Actor,
    job: Job,
    workspace: Workspace,
    operation: Operation | None,
    cleanup: ExitStack,
    mode: Mode = _EXECUTION,
    planned: PlannedTables | None = None,
) -> Run:
    """Load and check the job's builders, and lock what they read. A plan has no operation, so no locks."""
    store = actor.store
    table = store.catalog.table(job.table_id) or (planned.new_tables[job.table_id] if planned else None)
    assert table is not None
    hold = operation.hold if operation else lambda instance: True
    reader = actor.but(store=store.for_reader(job.version))
    inputs = Inputs(reader.store, partial(_pinned_metadata, store, workspace), job.snapshot, hold, planned)
    operation_id = operation.id if operation else None
    keywords = {"id": operation_id or PLANNING, "author": job.author}
    previous = instance_by_id(store, job.previous) if job.previous else None
    earlier_columns = partial(row_columns, previous)
    steps = load_steps(job.table, job.builders, job.modules, inputs.find, keywords, earlier_columns)
    if previous and operation and steps[0].builder.spec.keep_old:
        operation.require_held(previous)
    previous = None if previous and previous.archived else previous
    steps = [with_recorded_choices(step, store.catalog, table.id) for step in steps]
    with suppress(FileNotFoundError):  # it was deleted just now
        steps = with_pasts(steps, previous, table.id, job.corrections)
    corrections = standing_corrections(store.layout, table, job.corrections, renames_in(steps))
    steps = in_order(steps, corrections, table.id)
    parent = _parent(actor, operation)
    spent = spent_by(actor, operation.id) if operation else 0.0
    budget = Budget(job.options.max_cost, spent, parent.budget if parent else None)
    directory = store.layout.working_directory(job.working_directory)

    def setup(builder: Builder) -> Setup:
        versions = builder.spec.resources if isinstance(builder.spec, ColumnBuilder) else {}
        keys = (ResourceKey(table.id, builder.name, *each) for each in versions.items())
        live = {key.argument: actor.resources[key] for key in keys if key in actor.resources}
        return Setup(job.modules, directory, cleanup, live)

    load_functions(steps, setup, str(store.layout.root), capped=budget.left is not None)
    copied = ("table", "table_id", "version", "description", "origin", "corrections", "working_directory")
    info = InstanceInfo(packages=package_versions(steps), **{name: getattr(job, name) for name in copied})
    if mode.ignores_corrections:
        corrections = [each for each in corrections if each.column not in computed_columns(steps)]
    only_from = job.inherited if job.options.force_execute else None
    above = parent.control if parent else None
    execution_id = operation_id if mode.is_execution else None
    control = Control(above, execution_id, lambda: operation.current().request if operation else None)
    read_again = partial(reread, reader, directory)
    records = CallRecords(store, workspace, table, operation_id, actor.author, read_again, only_from)
    if operation:
        pools = [pool for step in steps for pool in records.pools(step, steps)]
        pools += [pool for step in steps for pool in records.earlier_pools(step, steps)]
        pools += [pool for step in steps if step.builder.has_users_code for pool in step_pools(table, step)]
        operation.lock(Lock(POOLS, pool, exclusive=False) for pool in pools)
    return Run(
        mode=mode,
        steps=steps,
        inputs=inputs,
        previous=previous,
        corrections=corrections,
        caller=Caller(job, records, control, budget, partial(is_running, store)),
        instance=NewInstance(workspace, info, previous),
        progress=RunProgress(),
    )


def _parent(actor: Actor, operation: Operation | None) -> Parent | None:
    if operation is None or operation.info.parent is None:
        return None
    if (call := actor.call) and (parent := call.start_child()):
        return parent  # type: ignore[no-any-return]
    for above in ancestors(actor.store, actor.author if actor.parent else None):
        if above.arguments.get("max_cost") is not None:
            this = "an execution started outside its own calls' threads"
            raise BudgetError(f"{above.id} has a max_cost, which cannot reach {this}")
    return None


def spent_by(actor: Actor, operation_id: str) -> float:
    """The known cost of an operation's sealed calls, and its children's."""
    catalog = actor.store.catalog
    ids = [operation_id, *(child.id for child in catalog.descendants(operation_id))]
    segments = [segment for each in ids for segment in catalog.segments(operation=each)]
    return sum((each.cost + each.reserved for each in segments), 0.0)


def _pinned_metadata(store: Store, workspace: Workspace, name: str) -> Frame:
    """A metadata table as the operation first saw it, also after a resume."""
    objects, file = workspace.objects, metadata_file(name)
    kept = workspace.load(file, list[ColumnInfo])
    if kept and all(objects.adopt(each) for info in kept for each in column_objects(info, objects.find)):
        columns = {info.name: workspace.column(info).whole() for info in kept}
        return Frame(columns, len(columns[kept[0].name]))
    frame = metadata_frame(store, name)
    workspace.save(file, [put_slices(objects, each, [cells]).info for each, cells in frame.columns.items()])
    return frame


DISTRIBUTION = "tablevault-engine"


def package_versions(steps: Sequence[Step]) -> dict[str, str]:
    """Of Python, TableVault, and what the builders' code imports. They are recorded, and count in no key."""
    imports = {name for step in steps for code in step.builder.codes for name in code.imports}
    imports |= {type(step.builder.spec).__module__.partition(".")[0] for step in steps}
    versions = [_version(name) for name in (DISTRIBUTION, *sorted(imports - {"tablevault"}))]
    return {"python": platform.python_version(), **dict(filter(None, versions))}


@cache
def _version(name: str) -> tuple[str, str] | None:
    try:
        return name, metadata.version(name)
    except metadata.PackageNotFoundError:  # looking through every package is slow, so it comes second
        is_found = name not in sys.stdlib_module_names and is_installed(name)
        providers = metadata.packages_distributions().get(name) if is_found else None
        return (providers[0], metadata.version(providers[0])) if providers else None
