"""What an unfinished execution has made so far: to look at, or to commit as a partial instance."""

import msgspec

from tablevault.reads.unfinished import load_checkpoint, split_checkpoint
from tablevault.store.building import InstanceBuilder
from tablevault.store.ending import ClaimedOperation
from tablevault.store.moving import ways_from_vault
from tablevault.store.unfinished import Job
from tablevault.values.keys import check_key
from tablevault.values.plain import UnstorableError
from tablevault.writes.drafts import save_modules


def materialize(claimed: ClaimedOperation, job: Job, author: str) -> None:
    """Stop an operation, and commit what it has made. Its draft stays, to be executed again."""
    store, workspace = claimed.store, claimed.workspace
    workspace.seal_all(store.catalog)
    point = load_checkpoint(workspace)
    info, rest = split_checkpoint(store, workspace, point) if point else (None, [])
    if point is None or info is None or not info.rows:
        claimed.end("stopped", author, notes=("it had made no rows yet, so no instance was added",))
        return
    instance = InstanceBuilder(workspace, info)
    for builder, made in rest:
        if builder.index:
            try:
                check_key(info.primary_key, [made.columns[name].whole() for name in info.primary_key])
            except UnstorableError as error:
                claimed.end("stopped", author, error=f"no instance was added: {error}")
                return
        instance.add(builder, made)
    instance.attach_texts(job.builders, {name: job.modules[name] for name in point.modules})
    instance.update(status="partial", outside=ways_from_vault(store.layout, instance.info) or msgspec.UNSET)
    instance.stage()
    claimed.stop_children(author)
    with claimed.ending("stopped", author) as transaction:
        claimed.info = claimed.info.but(instance_id=instance.commit(transaction, claimed.info))
        save_modules(claimed, transaction, {name: job.modules[name] for name in job.new_modules})
