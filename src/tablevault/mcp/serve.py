"""Run the MCP server on stdin and stdout."""

import os
from importlib.util import find_spec

from tablevault.errors import TableVaultError
from tablevault.writes.running.jobs import check_cap


def serve(
    path: str | os.PathLike[str],
    author: str | None = None,
    allow_write: bool = False,
    max_cost: float | None = None,
) -> None:
    """Serve until the client leaves, then pause the executions that are still running.

    Writes need `allow_write`, and are logged under `author`, by default `agent:` and the client's
    name. `max_cost` is USD for all that this server spends.
    """
    if find_spec("mcp") is None:
        raise TableVaultError('the MCP server needs the "mcp" extra: in a clone, run pip install ".[mcp]"')
    from tablevault.mcp.agent import Agent
    from tablevault.mcp.server import make_server

    agent = Agent(path, author, check_cap(max_cost))
    try:
        make_server(agent, allow_write=allow_write).run("stdio")
    finally:
        agent.pause_running()
