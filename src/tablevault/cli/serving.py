"""Commands that start the review page, the server for agents, and the demo."""

from typing import Annotated

from typer import Argument, Option

from tablevault.cli.options import MaxCost, Session
from tablevault.cli.output import say
from tablevault.cli.wiring import Command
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
        str | None,
        Argument(metavar="[FOLDER]", help="Your documents. Default: some samples.", show_default=False),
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


COMMANDS = [Command(ui), Command(mcp), Command(demo)]
