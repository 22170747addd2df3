"""Commands that try a model, or start the review page, the server for agents or the demo."""

import json
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tablevault.cli.options import Commands, Json, MaxCost, Session
from tablevault.cli.output import say, say_result
from tablevault.errors import ArgumentError, BuilderError
from tablevault.models.services import EXAMPLE_MODEL


def ui(
    session: Session,
    port: Annotated[
        int, Option(min=0, max=65535, metavar="N", help="Default: any free one.", show_default=False)
    ] = 0,
    no_open: Annotated[bool, Option("--no-open", help="Only print the URL; open no browser.")] = False,
    read_only: Annotated[bool, Option("--read-only", help="Allow no write.")] = False,
) -> None:
    """Serve the review page on this computer."""
    from tablevault.web.serve import serve

    serve(session.open(progress=False), port=port, open_browser=not no_open, read_only=read_only)


def mcp(
    session: Session,
    allow_write: Annotated[bool, Option("--allow-write", help="Let the agent write and execute.")] = False,
    max_cost: MaxCost = None,
) -> None:
    """Serve the vault to an agent, by MCP on stdin and stdout.

    Its writes are logged under --author, and by default under the agent's own name.
    """
    from tablevault.mcp.serve import serve

    serve(session.path, author=session.author, allow_write=allow_write, max_cost=max_cost)


def demo(
    session: Session,
    folder: Annotated[
        str | None, Argument(metavar="[FOLDER]", help="Your documents. Default: some samples.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help=f"A chat model to ask, such as {EXAMPLE_MODEL}.")
    ] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="That model's server.")] = None,
    embedding_model: Annotated[
        str | None, Option(metavar="NAME", help="The local embedding model: a name or a folder.")
    ] = None,
) -> None:
    """Sort documents into fiction and non-fiction, in a new vault.

    It needs no API key.
    """
    from tablevault.demo.story import run_demo

    run_demo(
        folder, vault=session.vault, model=model, base_url=base_url, embedding_model=embedding_model, say=say
    )


COMMANDS: Commands = [ui, mcp, demo]


def check_model(
    model: Annotated[str, Argument(metavar="MODEL", help=f"Such as {EXAMPLE_MODEL}.")],
    base_url: Annotated[str | None, Option(metavar="URL", help="The model's server.")] = None,
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The environment variable that holds the key.")
    ] = None,
    embedding: Annotated[bool, Option("--embedding", help="It is an embedding model.")] = False,
    field: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE",
            help="Another builder field, as text, JSON or YAML, such as structured=prompt. Repeatable.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Try a model with a few tiny calls, and say what works.

    It checks the key, labels, a schema, token counts and the price. It needs no vault, and exits with 1
    unless all of them work.
    """
    from tablevault.models import check

    named = {"model": model, "base_url": base_url, "api_key_env": api_key_env}
    fields = dict(map(_field, field or ())) | {name: value for name, value in named.items() if value}
    result = check.check_model(fields, is_embedding=embedding)
    say_result(result, as_json)
    if not result.works:
        raise typer.Exit(1)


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


MODEL_COMMANDS: Commands = [check_model]
