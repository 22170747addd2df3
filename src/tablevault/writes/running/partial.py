"""What an unfinished execution has made so far: to look at, or to commit as a partial instance."""

import secrets
from collections.abc import Mapping
from dataclasses import replace

from tablevault.engine import checkpoint
from tablevault.engine.instance import Made, NewInstance
from tablevault.store.ending import ClaimedOperation
from tablevault.store.records import BuilderInfo, InstanceInfo
from tablevault.store.staging import stage
from tablevault.store.store import Store
from tablevault.store.unfinished import Checkpoint, Job
from tablevault.store.workspace import Workspace
from tablevault.values.column import Column, Frame
from tablevault.values.keys import check_key
from tablevault.values.plain import UnstorableError
from tablevault.writes.drafts import save_modules


def _waiting(
    store: Store, workspace: Workspace, point: Checkpoint
) -> tuple[InstanceInfo, list[tuple[BuilderInfo, Made]]]:
    """The finished part, and the columns of each builder that is not finished."""
    rest = []
    for builder in point.waiting:
        made = checkpoint.made_so_far(store, workspace, point, builder)
        if builder.index:
            key = point.running.primary_key if point.running else ()
            point = point.but(info=point.info.but(rows=len(made.origins.segment), primary_key=key))
        rest.append((builder, made))
    return point.info, rest


def partial_frame(store: Store, operation_id: str) -> Frame:
    """Cells that are not made yet are null. Raises `FileNotFoundError` if the operation has moved on."""
    workspace = Workspace.of(store.layout, operation_id)
    if (point := checkpoint.load(workspace)) is None:
        if not workspace.folder.exists():
            raise FileNotFoundError(workspace.folder)
        return Frame({}, 0)
    info, rest = _waiting(store, workspace, point)
    columns = {column.name: workspace.column(column, placed=True).whole() for column in info.schema}
    for _, made in rest:
        columns |= _placed(workspace, {name: each.whole() for name, each in made.columns.items()})
    return Frame(columns, info.rows)


def _placed(workspace: Workspace, columns: Mapping[str, Column]) -> dict[str, Column]:
    placed = dict(columns)
    for name, column in columns.items():
        if column.artifacts:
            folder = workspace.view(secrets.token_hex(8))
            workspace.place(column.artifacts, folder)
            placed[name] = replace(column, folder=str(folder))
    return placed


def materialize(claimed: ClaimedOperation, job: Job, author: str) -> None:
    """Stop an operation, and commit what it has made. Its draft stays, to be executed again."""
    store, workspace = claimed.store, claimed.workspace
    workspace.seal_all(store.catalog)
    point = checkpoint.load(workspace)
    info, rest = _waiting(store, workspace, point) if point else (None, [])
    if point is None or info is None or not info.rows:
        claimed.end("stopped", author, notes=("it had made no rows yet, so no instance was added",))
        return
    instance = NewInstance(workspace, info)
    for builder, made in rest:
        if builder.index:
            try:
                check_key(info.primary_key, [made.columns[name].whole() for name in info.primary_key])
            except UnstorableError as error:
                claimed.end("stopped", author, error=f"no instance was added: {error}")
                return
        instance.add(builder, made)
    modules = {name: job.modules[name] for name in point.modules}
    staged = stage(workspace, instance.info.but(status="partial"), job.builders, modules)
    claimed.stop_children(author)
    with claimed.ending("stopped", author) as transaction:
        claimed.info = claimed.info.but(instance_id=staged.commit(transaction, claimed.info).id)
        save_modules(claimed, transaction, {name: job.modules[name] for name in job.new_modules})
