"""The command that tries a model."""

import json
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tablevault.cli.options import Json
from tablevault.cli.output import say_result
from tablevault.cli.wiring import Command
from tablevault.errors import ArgumentError, BuilderError
from tablevault.models.services import EXAMPLE_MODEL


def check_model(
    model: Annotated[str, Argument(metavar="MODEL", help=f"Such as {EXAMPLE_MODEL}.", show_default=False)],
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


COMMANDS = [Command(check_model)]
