"""The routes, the guard in front of them, and the readable form of each error."""

import mimetypes
import re
import secrets
from collections.abc import Callable
from functools import partial
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tablevault import errors
from tablevault.values.records import Record
from tablevault.values.text import printable
from tablevault.vault import TableVault
from tablevault.web import artifacts, cells, compare, history, overview, review, table
from tablevault.web.instances import NoInstanceError
from tablevault.web.pages import PageRequest

ROUTES: list[tuple[str, str, Callable[[PageRequest], Response]]] = [
    ("GET", "/", overview.show),
    ("GET", "/tones.css", lambda visit: visit.render("tones.css")),
    ("GET", "/operations", lambda visit: visit.render("operations.html", **overview.watched(visit.tv))),
    ("POST", "/operations/{process_id}/{action}", overview.control),
    ("GET", "/spend", lambda visit: visit.render("spend.html", spend=overview.spend(visit.tv))),
    ("GET", "/history", history.show),
    ("GET", "/tables/{table}", table.show),
    ("GET", "/tables/{table}/state", table.show_state),
    ("GET", "/tables/{table}/checks", lambda visit: visit.render("checks.html")),
    ("GET", "/tables/{table}/cell", cells.show_panel),
    ("GET", "/tables/{table}/artifact", artifacts.send),
    ("GET", "/tables/{table}/compare", compare.show),
    ("GET", "/tables/{table}/paired", compare.show_paired),
    ("POST", "/tables/{table}/promote", compare.promote),
    ("GET", "/tables/{table}/review", review.show),
    ("GET", "/tables/{table}/queue", review.show_queue),
    ("GET", "/tables/{table}/progress", review.show_progress),
    *(("POST", "/tables/{table}/" + each, partial(cells.save, each)) for each in cells.VERDICTS),
]


def create_app(tv: TableVault, token: str, resumed: set[str], *, read_only: bool) -> ASGIApp:
    """`resumed` collects the ids of the operations that the page resumes in this process."""
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may call it plain text
    static = Mount("/static", StaticFiles(packages=[("tablevault.web", "static")]))
    handlers = dict.fromkeys((errors.TableVaultError, HTTPException, Exception), _explain)
    app = Starlette(routes=[*(_route(*each) for each in ROUTES), static], exception_handlers=handlers)
    app.state.tv, app.state.resumed, app.state.read_only = tv, resumed, read_only
    app.state.labels = {}  # those offered so far, for each column that declares none
    return _Guard(app, token, read_only=read_only)


def _route(method: str, path: str, handle: Callable[[PageRequest], Response]) -> Route:
    async def endpoint(request: Request) -> Response:
        query = tuple(dict.fromkeys(pair for pair in request.query_params.multi_items() if pair[1]))
        form = parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True)
        given = {**dict(query), **dict(form), **request.path_params}
        return await run_in_threadpool(handle, PageRequest(request, request.app.state.tv, given, query))

    return Route(path, endpoint, methods=[method])


def _explain(request: Request, error: Exception) -> Response:
    tv, message = request.app.state.tv, str(error)
    if isinstance(error, HTTPException):
        status, title, message = error.status_code, error.detail, "This address leads to no page."
    elif isinstance(error, NoInstanceError):
        status, title = 404, "No instance yet"
    elif isinstance(error, errors.NotFoundError):
        deleted = history.deletion_of(tv, request.path_params.get("table"))
        status, title, message = 404, "Deleted" if deleted else "Not found", deleted or message
    elif isinstance(error, errors.LockError | errors.ProcessError | errors.ConflictError):
        status, title = 409, "Conflict"
    elif isinstance(error, errors.DoubtfulValueError):
        status, title = 422, "That value may not be meant"
    elif isinstance(error, errors.TableVaultError):
        status, title = 400, "That cannot be done"
    else:
        status, title = 500, "Something went wrong"
        message = f"{type(error).__name__}: {error}. The terminal that serves this page has the details."
    if "text/html" in request.headers.get("accept", ""):
        return PageRequest(request, tv, {}).render("error.html", status, title=title, message=message)
    return PlainTextResponse(printable(message), status)


# Any port, so that the page works through a forwarded one. DNS rebinding needs another name.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.I)

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With no-referrer, a browser would send the page's own forms with "Origin: null".
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class _Guard(Record, frozen=True):
    """Decides which requests reach the page, and what a browser may do with the responses.

    The token is the first part of every path. A cookie would not do: browsers send it to every server on
    loopback, whatever its port.
    """

    app: ASGIApp
    token: str
    read_only: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if scope["path"].startswith(f"/{self.token}/static/"):  # a new start has new addresses
                    headers["Cache-Control"] = "private, max-age=86400"
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        refusal = self._refusal(scope)
        app = PlainTextResponse(refusal, 403) if refusal else self.app
        await app({**scope, "root_path": f"/{self.token}"}, receive, send_guarded)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _OWN_HOST.fullmatch(host):
            return "The review page answers only as 127.0.0.1 or localhost, not to this Host."
        if any(origin != f"http://{host}" for origin in headers.getlist("origin")):
            return "The review page refuses requests from another Origin."
        given = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self.token.encode()):
            return "The token is missing or out of date. Open the whole URL that `tablevault ui` printed."
        if self.read_only and scope["method"] not in ("GET", "HEAD"):
            return "This page is read-only. Start it without --read-only to make changes."
        return None
