"""Plan all that an execution, a `refresh` or a `run` would do."""

import os
from functools import partial

from tablevault.builders.references.source import Source
from tablevault.engine.plan import Plan
from tablevault.errors import ArgumentError, TableVaultError, warn
from tablevault.provenance.actor import Actor
from tablevault.provenance.sources import InstanceSource
from tablevault.provenance.staleness import Inspector
from tablevault.store.lookup import version_tried
from tablevault.store.names import DefaultVersion
from tablevault.writes.build.build import finder
from tablevault.writes.build.folder import read_folder
from tablevault.writes.build.refresh import LostSources, refresh_requests, upstream_first
from tablevault.writes.running.jobs import Request
from tablevault.writes.running.planning import plan_table, planning


def plan(
    actor: Actor,
    name: str | None,
    version: str,
    folder: str | os.PathLike[str] | None,
    *,
    upstream: bool,
) -> Plan:
    if folder is not None:
        if name is not None:
            raise ArgumentError("give either table_name or folder")
        return _plan_run(actor, folder, str(version))
    if name is None or upstream:
        return _plan_refresh(actor, name, None if isinstance(version, DefaultVersion) else version)
    return plan_table(
        actor, name, version_tried(actor.store, name, version), Inspector(actor.store).stale_above
    )


def _plan_refresh(actor: Actor, name: str | None, version: str | None) -> Plan:
    store = actor.store
    inspector, lost = Inspector(store), LostSources(store)
    with planning(actor) as planner:
        for instance, request in refresh_requests(store, upstream_first(store, name, version)):
            if planner.reads_planned(instance) or inspector.staleness(instance).reasons:
                try:
                    planner.add(request.table, request.version, partial(_itself, request))
                except TableVaultError as error:
                    if name is not None or not lost.explains(request, error):
                        raise
        if text := lost.text():
            warn(f"{text} The plan is for the other tables.")
        return planner.whole()


def _itself(request: Request) -> Request:
    return request


def _plan_run(actor: Actor, folder: str | os.PathLike[str], version: str) -> Plan:
    store, workflow = actor.store, read_folder(actor, folder, version)
    with planning(actor) as planner:

        def find(name: str, selector: str | None) -> Source:
            planned = planner.tables.find(name, selector)
            return InstanceSource(planned) if planned else finder(store)(name, selector)

        def request(name: str) -> Request:
            builders = workflow.tables[name].builders(store, version, find)
            return Request(
                name,
                version,
                builders=builders,
                modules=workflow.modules,
                working_directory=str(workflow.root),
            )

        for name in workflow.tables:
            planner.add(name, version, partial(request, name))
        return planner.whole()
