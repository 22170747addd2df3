"""The routes, and the readable form of each error."""

import mimetypes
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from tablevault.errors import (
    ConflictError,
    DoubtfulValueError,
    LockError,
    NotFoundError,
    ProcessError,
    TableVaultError,
)
from tablevault.values.text import printable
from tablevault.vault import TableVault
from tablevault.web import (
    artifacts,
    cell,
    compare,
    correcting,
    history,
    operations,
    overview,
    review,
    spend,
    table,
)
from tablevault.web.guard import Guard
from tablevault.web.instances import NoInstanceError
from tablevault.web.labels import LabelKeys
from tablevault.web.pages import PageRequest

ROUTES: list[tuple[str, str, Callable[[PageRequest], Response]]] = [
    ("GET", "/", overview.show),
    ("GET", "/operations", operations.show),
    ("POST", "/operations/{process_id}/{action}", operations.control),
    ("GET", "/spend", spend.show),
    ("GET", "/history", history.show),
    ("GET", "/tables/{table}", table.show),
    ("GET", "/tables/{table}/state", table.show_state),
    ("GET", "/tables/{table}/cell", cell.show),
    ("GET", "/tables/{table}/artifact", artifacts.send),
    ("GET", "/tables/{table}/compare", compare.show),
    ("GET", "/tables/{table}/paired", compare.show_paired),
    ("POST", "/tables/{table}/promote", compare.promote),
    ("GET", "/tables/{table}/review", review.show),
    ("GET", "/tables/{table}/queue", review.show_queue),
    ("GET", "/tables/{table}/progress", review.show_progress),
    ("POST", "/tables/{table}/correct", correcting.correct),
    ("POST", "/tables/{table}/confirm", correcting.confirm),
    ("POST", "/tables/{table}/undo", correcting.undo),
    ("POST", "/tables/{table}/withdraw", correcting.withdraw),
]


def create_app(tv: TableVault, token: str, resumed: set[str], *, read_only: bool) -> ASGIApp:
    """`resumed` collects the ids of the operations that the page resumes in this process."""
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may call it plain text
    app = Starlette(
        routes=[
            *(_route(*each) for each in ROUTES),
            Mount("/static", StaticFiles(packages=[("tablevault.web", "static")])),
        ],
        exception_handlers={TableVaultError: _explain, HTTPException: _explain, Exception: _explain},
    )
    app.state.tv, app.state.resumed, app.state.read_only = tv, resumed, read_only
    app.state.label_keys = LabelKeys()
    return Guard(app, token, read_only=read_only)


def _route(method: str, path: str, handle: Callable[[PageRequest], Response]) -> Route:
    async def endpoint(request: Request) -> Response:
        return await run_in_threadpool(handle, await PageRequest.of(request))

    return Route(path, endpoint, methods=[method])


def _explain(request: Request, error: Exception) -> Response:
    message = str(error)
    if isinstance(error, HTTPException):
        status, title, message = error.status_code, error.detail, "This address leads to no page."
    elif isinstance(error, NoInstanceError):
        status, title = 404, "No instance yet"
    elif isinstance(error, NotFoundError):
        deleted = history.deletion_of(request.app.state.tv, request.path_params.get("table"))
        status, title, message = 404, "Deleted" if deleted else "Not found", deleted or message
    elif isinstance(error, LockError | ProcessError | ConflictError):
        status, title = 409, "Conflict"
    elif isinstance(error, DoubtfulValueError):
        status, title = 422, "That value may not be meant"
    elif isinstance(error, TableVaultError):
        status, title = 400, "That cannot be done"
    else:
        status, title = 500, "Something went wrong"
        message = f"{type(error).__name__}: {error}. The terminal that serves this page has the details."
    if "text/html" in request.headers.get("accept", ""):
        return PageRequest(request, {}).render("error.html", status, title=title, message=message)
    return PlainTextResponse(printable(message), status)
