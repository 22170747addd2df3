"""Plan an execution, a `refresh` or a `run`: the same runs, with no column call and nothing committed."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tablevault.builders.references.source import Source
from tablevault.engine.control import HaltedRun
from tablevault.engine.execute import execute
from tablevault.engine.plan import BuilderPlan, Plan, plan_of
from tablevault.engine.prepare import reads_pending_cells
from tablevault.engine.run import Bound, Mode, Run, weakest
from tablevault.errors import ArgumentError, ProcessError, TableVaultError, warn
from tablevault.provenance.actor import Actor
from tablevault.provenance.sources import InstanceSource, NotKnownYet, PlannedTables, finder
from tablevault.reads.staleness import Inspector
from tablevault.store import calls, names
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_table, version_meant
from tablevault.store.objects import Objects
from tablevault.store.records import TableInfo
from tablevault.store.store import Store, writing
from tablevault.store.workspace import Workspace
from tablevault.writes.build.folder import TableFiles, read_folder
from tablevault.writes.build.refresh import LostSources, refresh_requests
from tablevault.writes.protocol import AnyPath, operate
from tablevault.writes.running.jobs import Request, make_job, open_run


def plan(
    actor: Actor, name: str | None, version: str | None, folder: AnyPath | None, *, upstream: bool
) -> Plan:
    """Takes no lock and writes nothing, unless an index builder turns out to cost money."""
    if folder is not None and name is not None:
        raise ArgumentError("give either table_name or folder")
    store, workflow = actor.store, None if folder is None else read_folder(actor, folder, version)
    with writing(), ExitStack() as cleanup:
        planner = Planner(actor, cleanup)
        if workflow:
            for each, files in workflow.tables.items():
                request = Request(each, version_meant(store, each, version), modules=workflow.modules)
                planner.add(request.but(working_directory=workflow.root), files)
        elif name is None or upstream:
            _add_stale(planner, store, name, version)
        else:
            run = planner.dry_run(Request(name, version_meant(store, name, version)), find_table(store, name))
            stale = Inspector(store).stale_above(Instance(store.layout, run.table, run.info))
            return replace(plan_of(run), stale_sources=tuple(stale))
        builders = tuple(each for plan in planner.plans for each in plan.builders)
        return Plan(None, None, sum(plan.rows for plan in planner.plans), builders)


def _add_stale(planner: "Planner", store: Store, name: str | None, version: str | None) -> None:
    """Plan what a `refresh` would execute."""
    inspector, lost = Inspector(store), LostSources(store)
    for instance, request in refresh_requests(store, name, version):
        is_due = instance is None or planner.reads_planned(instance) or instance.info.reads_database
        if is_due or (instance and inspector.staleness(instance).reasons):
            try:
                planner.add(request)
            except TableVaultError as error:
                if name is not None or not lost.explains(request, error):
                    raise
    if text := lost.text():
        warn(f"{text} The plan is for the other tables.")


class _StagedInstance(Instance, frozen=True):
    """A planned instance, which lies in the plan's temporary folder."""

    place: Path = Path()
    objects: Objects | None = None

    def listed_path(self, checksum: str) -> Path:
        assert self.objects is not None
        return Path(self.objects.find(checksum))

    @property
    def folder(self) -> Path:
        return self.place


class Planner:
    """Plans tables one after another. Each reads the earlier ones as they would be by then."""

    def __init__(self, actor: Actor, cleanup: ExitStack) -> None:
        self._actor, self._cleanup = actor, cleanup
        self.tables = PlannedTables()
        self._bounds: dict[str, Bound | None] = {}
        """How the rows of each planned table err, by its id."""
        self.plans: list[Plan] = []

    def reads_planned(self, instance: Instance) -> bool:
        view = self._actor.store.for_reader(instance.info.version)
        try:
            return any(self.tables.find(view, edge.table, edge.selector) for edge in instance.info.lineage)
        except NotKnownYet:
            return True

    def dry_run(self, request: Request, table: TableInfo) -> Run:
        """Raises `NotKnownYet` if its rows cannot be told before other tables' calls are made."""
        actor = self._actor
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        (workspace := Workspace(actor.store.layout, Path(folder).resolve())).create()
        job = make_job(actor, request, table)
        run = open_run(actor, job, workspace, None, self._cleanup, Mode(dry=True), self.tables)
        index = run.steps[0].builder
        if table.has_side_effects and not index.is_free:
            why = f"a plan would run its index builder {index.name}"
            raise ArgumentError(f'"{table.name}" has side effects, and {why}')
        if self.plans and not index.is_free and reads_pending_cells(run.steps[0]):
            raise NotKnownYet  # it may cost money, and would be given only some of its input
        try:
            execute(run)
        except HaltedRun:
            raise run.control.error or ProcessError("the plan was halted") from None
        finally:
            _keep_spend(actor, run)
        return run

    def add(self, request: Request, files: TableFiles | None = None) -> None:
        """Plan one more table: with the builders of a workflow's `files`, if they are given."""
        store, name, version = self._actor.store, request.table, request.version
        if (table := store.catalog.table_named(name)) is None:
            author, now = self._actor.author, names.now()
            table = TableInfo(id=names.new_table_id(), name=name, author=author, operation="", created=now)
            self.tables.new_tables[table.id] = table

        def find(source: str, selector: str | None) -> Source:
            planned = self.tables.find(store.for_reader(version), source, selector)
            return InstanceSource(planned) if planned else finder(store, version)(source, selector)

        try:
            if files:
                request = request.but(builders=files.builders(store, version, find))
            run = self.dry_run(request, table)
        except (NotKnownYet, TableVaultError) as error:
            # With rows missing upstream, a column that they would bring may be missing too.
            if not isinstance(error, NotKnownYet) and "at least" not in self._bounds.values():
                raise
            reason = "its rows depend on cells that are not made yet, so its calls cannot be counted"
            unknown = BuilderPlan("rows", (), 0, 0, reason, None, None, None, name, version, "at least")
            self.plans.append(Plan(name, version, 0, (unknown,)))
            self._bounds[table.id] = "at least"
            self.tables.instances.setdefault(table.id, {})[version] = None
            return
        upstream = weakest(*(self._bounds.get(edge.table_id or "") for edge in run.info.lineage))
        self.plans.append(plan_of(run, upstream))
        self._bounds[table.id] = weakest(upstream, run.progress.rows_bound)
        run.instance.update(id=names.new_id(version))
        run.instance.attach_texts(run.job.builders, {})
        folder = run.instance.stage(is_planned=True)
        staged = _StagedInstance(store.layout, table, run.info, place=folder, objects=run.workspace.objects)
        self.tables.instances.setdefault(table.id, {})[version] = staged


def _keep_spend(actor: Actor, run: Run) -> None:
    """The ledger misses no call that cost money, and a cached index builder is not paid for twice."""
    run.workspace.seal_all(actor.store.catalog)
    worth = [each for each in run.workspace.sealed.values() if each.cost or each.unpriced or each.reusable]
    if not worth:
        return
    with operate(actor, "plan", None, table=run.job.table) as operation:
        for info in worth:
            table = calls.read_segment(run.workspace.segment_path(info.id))
            for checksum in {each for listed in table["objects"].drop_null().to_pylist() for each in listed}:
                operation.workspace.objects.put_file(run.workspace.objects.find(checksum))
            operation.workspace.write_segment(info.but(operation=operation.id), [table])
        with operation.commit(table_id=run.table.id, version=run.job.version):
            pass
