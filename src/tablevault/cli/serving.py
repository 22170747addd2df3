"""Commands that try a model, or start the review page, the server for agents or the demo."""

import json
from typing import Any

import typer

from tablevault.cli.command import Section, Session
from tablevault.cli.output import FAILED, Output, say
from tablevault.errors import ArgumentError, BuilderError

SERVERS = Section("Servers and the demo")
MODELS = Section("Models")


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
