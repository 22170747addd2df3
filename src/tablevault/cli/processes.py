"""Commands that watch and control operations."""

from typing import Annotated

import typer
from typer import Argument, Option

from tablevault.cli.options import Commands, Json, MaxCost, Session, Vault
from tablevault.cli.output import (
    BLOCKED,
    FAILED,
    say,
    say_all_executed,
    say_executed,
    say_frame,
    say_json,
    say_result,
)
from tablevault.errors import ArgumentError

Id = Annotated[str, Argument(metavar="ID", help="An operation's id, as `ps` lists it.")]
AnyId = Annotated[str | None, Argument(metavar="[ID]", help="An operation's id.")]


def ps(tv: Vault, process_id: AnyId = None, as_json: Json = False) -> None:
    """List the unfinished operations, or describe any one."""
    import pandas as pd

    from tablevault.values.text import money

    if process_id is not None:
        say_result(tv.get_process(process_id), as_json)
        return
    active = tv.get_active_processes().values()
    if as_json:
        say_json([each.to_dict() for each in active])
    elif not active:
        say("No operation is running, paused or interrupted.")
    else:
        rows = [
            {
                "id": each.id,
                "table": each.table,
                "status": each.status,
                "done": f"{each.computed + each.reused + each.failed:,}/{each.total:,}",
                "cost": "unknown" if each.cost is None else money(each.cost),
                "author": each.author,
                "failed": each.failed,
            }
            for each in active
        ]
        say_frame(pd.DataFrame(rows), whole=["id", "done"])


def pause(tv: Vault, process_id: Id, as_json: Json = False) -> None:
    """Pause an execution, once its calls in flight are recorded."""
    say_result(tv.get_process(tv.pause_process(process_id)), as_json)


def resume(
    session: Session,
    process_id: AnyId = None,
    interrupted: Annotated[bool, Option("--interrupted", help="Resume every interrupted one.")] = False,
    max_cost: MaxCost = None,
    as_json: Json = False,
) -> None:
    """Continue a paused or interrupted execution.

    --max-cost replaces its cap, and counts what it has spent already.
    """
    tv = session.open()
    if process_id is not None and not interrupted:
        say_executed(tv, tv.resume_process(process_id, max_cost=max_cost), as_json)
        return
    if process_id is not None or not interrupted or max_cost is not None:
        raise ArgumentError("give an ID, which `tablevault ps` lists, or else --interrupted by itself")
    waiting = [each.id for each in tv.get_active_processes().values() if each.status == "interrupted"]
    session.open(restart=True)
    say_all_executed(tv, waiting, "No operation is interrupted.", as_json)


def stop(
    tv: Vault,
    process_id: Id,
    materialize: Annotated[
        bool, Option("--materialize", help="Commit what is done as a partial instance.")
    ] = False,
    as_json: Json = False,
) -> None:
    """End an unfinished operation. Its finished calls are kept."""
    say_result(tv.get_process(tv.stop_process(process_id, materialize=materialize)), as_json)


def wait(
    tv: Vault,
    process_id: Id,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up after this long.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Wait until an operation is no longer running.

    Exits with 0 if it succeeded, 3 if it can be resumed, and otherwise 1.
    """
    process = tv.wait_process(process_id, timeout)
    say_result(process, as_json)
    if process.status != "succeeded":
        raise typer.Exit(BLOCKED if process.status in ("paused", "interrupted") else FAILED)


def generate_process_id(tv: Vault, as_json: Json = False) -> None:
    """Print a new id for a write's --process-id."""
    (say_json if as_json else say)(tv.generate_process_id())


COMMANDS: Commands = [ps, pause, resume, stop, wait, generate_process_id]
