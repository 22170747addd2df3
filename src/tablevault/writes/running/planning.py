"""Plan executions: the same runs, with no column call made and nothing committed."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tablevault.engine.control import HaltedRun
from tablevault.engine.execute import execute
from tablevault.engine.plan import BuilderPlan, Plan, plan_of
from tablevault.engine.prepare import reads_pending_cells
from tablevault.engine.run import Bound, Mode, Run, weakest
from tablevault.errors import ArgumentError, ProcessError, TableVaultError
from tablevault.provenance.actor import Actor
from tablevault.provenance.sources import NotKnownYet, PlannedTables
from tablevault.store import calls, names
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_table
from tablevault.store.objects import Objects
from tablevault.store.records import TableInfo
from tablevault.store.store import writing
from tablevault.store.workspace import Workspace
from tablevault.writes.protocol import operate
from tablevault.writes.running.jobs import Request, make_job, open_run


def plan_table(actor: Actor, name: str, version: str, stale_above: Callable[[Instance], list[str]]) -> Plan:
    """Takes no lock and writes nothing, unless the index builder turns out to cost money."""
    table = find_table(actor.store, name)
    with planning(actor) as planner:
        run = planner.dry_run(Request(name, version), table)
        stale = stale_above(Instance(actor.store.layout, table, run.info))
        return replace(plan_of(run), stale_sources=tuple(stale))


@contextmanager
def planning(actor: Actor) -> Iterator["Planner"]:
    with writing(), ExitStack() as cleanup:
        yield Planner(actor, cleanup)


@dataclass(frozen=True)
class _StagedInstance(Instance):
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
        self._plans: list[Plan] = []

    def whole(self) -> Plan:
        builders = tuple(each for plan in self._plans for each in plan.builders)
        return Plan(None, None, sum(plan.rows for plan in self._plans), builders)

    def reads_planned(self, instance: Instance) -> bool:
        return any(
            (names.normal(edge.table), edge.selector) in self.tables.instances
            for edge in instance.info.lineage
        )

    def dry_run(self, request: Request, table: TableInfo) -> Run:
        """Raises `NotKnownYet` if its rows cannot be told before other tables' calls are made."""
        actor = self._actor
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        (workspace := Workspace(actor.store.layout, Path(folder).resolve())).create()
        job = make_job(actor, request, table)
        run = open_run(actor, job, workspace, None, self._cleanup, Mode(dry=True), self.tables)
        index = run.steps[0].builder
        if table.has_side_effects and not index.is_free:
            raise ArgumentError(
                f'"{table.name}" has side effects, and a plan would run its index builder {index.name}'
            )
        if self._plans and not index.is_free and reads_pending_cells(run.steps[0]):
            raise NotKnownYet  # it may cost money, and would be given only some of its input
        try:
            execute(run)
        except HaltedRun:
            raise run.control.error or ProcessError("the plan was halted") from None
        finally:
            _keep_spend(actor, run)
        return run

    def add(self, name: str, version: str, request: Callable[[], Request]) -> None:
        """Plan one more table. `request` may raise `NotKnownYet` too."""
        store = self._actor.store
        table = store.catalog.table_named(name) or self._new_table(name)
        try:
            run = self.dry_run(asked := request(), table)
        except (NotKnownYet, TableVaultError) as error:
            # With rows missing upstream, a column that they would bring may be missing too.
            if not isinstance(error, NotKnownYet) and "at least" not in self._bounds.values():
                raise
            reason = "its rows depend on cells that are not made yet, so its calls cannot be counted"
            unknown = BuilderPlan("rows", (), 0, 0, reason, None, None, None, name, version, "at least")
            self._plans.append(Plan(name, version, 0, (unknown,)))
            self._bounds[table.id] = "at least"
            self._publish(table, version, None, aside=False)
            return
        upstream = weakest(*(self._bounds.get(edge.table_id or "") for edge in run.info.lineage))
        self._plans.append(plan_of(run, upstream))
        self._bounds[table.id] = weakest(upstream, run.progress.rows_bound)
        run.instance.update(id=names.new_id(version))
        run.instance.attach_texts(run.job.builders, {})
        folder = run.instance.stage(is_planned=True)
        staged = _StagedInstance(store.layout, table, run.info, place=folder, objects=run.workspace.objects)
        self._publish(table, version, staged, aside=asked.aside)

    def _new_table(self, name: str) -> TableInfo:
        table = TableInfo(
            id=names.new_table_id(), name=name, author=self._actor.author, operation="", created=names.now()
        )
        self.tables.new_tables[table.id] = table
        return table

    def _publish(self, table: TableInfo, version: str, instance: Instance | None, *, aside: bool) -> None:
        is_read = version == table.current if table.current else not aside
        for name in (table.name, *table.aliases):
            for selector in (version, None) if is_read else (version,):
                self.tables.instances[names.normal(name), selector] = instance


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
