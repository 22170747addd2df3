"""Commands beyond one table: control, check, tidy, share or serve a vault, try a model, run the demo."""

import json
from dataclasses import asdict, replace
from typing import Any

import typer

from tablevault.cli.command import Section, Session, Vault
from tablevault.cli.output import BLOCKED, FAILED, Output, ask_to_confirm, say, say_error, say_json
from tablevault.cli.parameters import parse_key
from tablevault.errors import ArgumentError, BuilderError, counted

UPKEEP = Section("Upkeep")
SHARING = Section("Sharing")
OPERATIONS = Section("Operations")
SERVERS = Section("Servers and the demo")
MODELS = Section("Models")


@UPKEEP.command("as_json")
def verify(tv: Vault, out: Output) -> None:
    """Rehash every stored file, and check the log and the catalog.

    Exits with 1 if there is a problem.
    """
    problems = tv.verify()
    out.value(problems, "\n".join(problems) or "The vault is sound.")
    if problems:
        raise typer.Exit(FAILED)


@UPKEEP.command("dry_run.gc unused_calls yes as_json")
def gc(tv: Vault, dry_run: bool, unused_calls: bool, yes: bool, out: Output) -> None:
    """Free the files that nothing uses."""
    if unused_calls and not dry_run and not yes and (calls := tv.gc(True, unused_calls=True).calls):
        results = f"the results of {counted(calls, 'call')}"
        ask_to_confirm(f"Erase {results}, which a later execution could have reused?")
    freed = tv.gc(dry_run, unused_calls=unused_calls)
    files = f"{counted(freed.files, 'file')} ({counted(freed.bytes, 'byte')})"
    line = f"{'Would free' if dry_run else 'Freed'} {files} and {counted(freed.calls, 'call')}"
    out.value(asdict(freed), line)


@UPKEEP.command("table_name keys.optional where.forget reason.forget json_key dry_run.forget yes as_json")
def forget(tv: Vault, json_key: bool, dry_run: bool, yes: bool, out: Output, **given: Any) -> None:
    """Erase rows, and all that was made from them, from every instance."""
    if "keys" in given:
        given["keys"] = [parse_key(key, json_key) for key in given["keys"]]
    if not dry_run and not yes:
        say_error(str(tv.forget(**given, dry_run=True)))
        ask_to_confirm("Erase this? It cannot be undone.")
    out.result(tv.forget(**given, dry_run=dry_run))


@UPKEEP.command()
def rebuild_catalog(tv: Vault) -> None:
    """Rebuild the catalog from the readable files."""
    tv.rebuild_catalog()
    say("Rebuilt the catalog")


@UPKEEP.command()
def schema() -> None:
    """Print the JSON Schema of builder files, for editors."""
    from tablevault.builders.registry import builder_schema

    say_json(builder_schema())


@SHARING.command("remote.optional tables reclaim as_json")
def push(tv: Vault, out: Output, **given: Any) -> None:
    """Send a remote what it lacks, after pulling what it has."""
    out.executed(tv.push(**given))


@SHARING.command("remote.optional tables only as_json")
def pull(tv: Vault, out: Output, **given: Any) -> None:
    """Take in what a remote, or another vault, has, and merge it."""
    out.executed(tv.pull(**given))


@SHARING.command("remote folder.clone as_json")
def clone(session: Session, remote: str, folder: str | None, out: Output) -> None:
    """Create a vault, and pull a remote into it."""
    from tablevault.sharing.pull import check_source

    check_source(remote)
    if (tv := session.overridden(vault=folder).open(create=None)).get_tables():
        raise ArgumentError(f"{tv.path} is a vault with tables already; pull into it, or name a new folder")
    replace(out, get_process=tv.get_process).executed(tv.pull(remote))


@OPERATIONS.command("process_id.optional as_json")
def ps(tv: Vault, process_id: str | None, out: Output) -> None:
    """List the unfinished operations, or describe any one."""
    from tablevault.display.rendering import cost_text

    if process_id is not None:
        out.result(tv.get_process(process_id))
        return
    active = tv.get_active_processes().values()
    if out.as_json or not active:
        out.value([each.to_dict() for each in active], "No operation is running, paused or interrupted.")
        return
    rows = []
    for each in active:
        done = f"{each.computed + each.reused + each.failed:,}/{each.total:,}"
        state = {"id": each.id, "table": each.table, "status": each.status, "done": done}
        rows.append({**state, "cost": cost_text(each.cost), "author": each.author, "failed": each.failed})
    out.frame(rows, whole=["id", "done"])


@OPERATIONS.command("process_id.required as_json")
def pause(tv: Vault, out: Output, **given: Any) -> None:
    """Pause an execution, once its calls in flight are recorded."""
    out.result(tv.get_process(tv.pause_process(**given)))


@OPERATIONS.command("process_id.optional interrupted max_cost as_json")
def resume(tv: Vault, session: Session, interrupted: bool, out: Output, **given: Any) -> None:
    """Continue a paused or interrupted execution.

    --max-cost replaces its cap, and counts what it has spent already.
    """
    if "process_id" in given and not interrupted:
        out.executed(tv.resume_process(**given))
        return
    if given or not interrupted:
        raise ArgumentError("give an ID, which `tablevault ps` lists, or else --interrupted by itself")
    waiting = [each.id for each in tv.get_active_processes().values() if each.status == "interrupted"]
    session.open(restart=True)
    out.all_executed(waiting, "No operation is interrupted.")


@OPERATIONS.command("process_id.required materialize as_json")
def stop(tv: Vault, out: Output, **given: Any) -> None:
    """End an unfinished operation. Its finished calls are kept."""
    out.result(tv.get_process(tv.stop_process(**given)))


@OPERATIONS.command("process_id.required timeout.wait as_json")
def wait(tv: Vault, out: Output, **given: Any) -> None:
    """Wait until an operation is no longer running.

    Exits with 0 if it succeeded, 3 if it can be resumed, and otherwise 1.
    """
    process = tv.wait_process(**given)
    out.result(process)
    if process.status != "succeeded":
        raise typer.Exit(BLOCKED if process.status in ("paused", "interrupted") else FAILED)


@OPERATIONS.command("as_json")
def generate_process_id(tv: Vault, out: Output) -> None:
    """Print a new id for a write's --process-id."""
    out.value(tv.generate_process_id())


@SERVERS.command("port open_browser read_only")
def ui(session: Session, **given: Any) -> None:
    """Serve the review page on this computer."""
    from tablevault.web.serve import serve

    serve(session.open(progress=False), **given)


@SERVERS.command("allow_write max_cost")
def mcp(session: Session, allow_write: bool, max_cost: float | None) -> None:
    """Serve the vault to an agent, by MCP on stdin and stdout.

    Its writes are logged under --author, and by default under the agent's own name.
    """
    from tablevault.mcp.serve import serve

    serve(session.path, author=session.author, allow_write=allow_write, max_cost=max_cost)


@SERVERS.command("folder.demo model.demo base_url.demo embedding_model")
def demo(session: Session, folder: str | None, **given: Any) -> None:
    """Sort documents into fiction and non-fiction, in a new vault.

    It needs no API key.
    """
    from tablevault.demo.story import run_demo

    run_demo(folder, vault=session.vault, say=say, **given)


@MODELS.command("model base_url api_key_env is_embedding fields as_json")
def check_model(fields: list[str] | None, is_embedding: bool, out: Output, **given: Any) -> None:
    """Try a model with a few tiny calls, and say what works.

    It checks the key, labels, a schema, token counts and the price. It needs no vault, and exits with 1
    unless all of them work.
    """
    from tablevault.models import check

    named = {name: value for name, value in given.items() if value}
    result = check.check_model(dict(map(_field, fields or ())) | named, is_embedding=is_embedding)
    out.result(result)
    if not result.works:
        raise typer.Exit(FAILED)


def _field(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentError("--field takes NAME=VALUE, such as structured=prompt.")
    try:
        return name, json.loads(value)
    except ValueError:
        if not value.lstrip().startswith(("{", "[")):
            return name, value
    from tablevault.formats import yaml_file

    try:
        return name, yaml_file.parse(name, f"--field {name}", f"value: {value}").fields["value"]
    except BuilderError:
        return name, value  # text may start with a bracket too
