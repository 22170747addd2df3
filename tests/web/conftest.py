import http.client
import os
import shutil
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import pytest
from model_server import Error, ModelServer
from support import module, write, write_docs

from tablevault import TableVault, call, llm
from tablevault.web.serve import ReviewServer

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()


class Site:
    """A review page on loopback. A path that starts with / goes without the token."""

    def __init__(self, tv, **options):
        self._server = ReviewServer(tv, **options)
        self.url = self._server.url
        self.port = urlsplit(self.url).port
        self._thread = threading.Thread(target=self._server.run)
        self._thread.start()

    def get(self, path="", headers=None, **query):
        return self._ask("GET", f"{path}?{urlencode(query, doseq=True)}", None, headers)

    def post(self, path, headers=None, **form):
        return self._ask("POST", path, urlencode(form), headers)

    def _ask(self, method, path, body, headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            target = path if path.startswith("/") else urlsplit(self.url).path + path
            connection.request(method, target, body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def close(self):
        self._server.stop()
        self._thread.join()


class Served:
    """Stands for the vault of the test that is running, so that a file's tests share one server."""

    def __init__(self):
        self.vault, self.gates = None, {}

    def __getattr__(self, name):
        found = getattr(self.vault, name)
        if (gate := self.gates.get(name)) is None:
            return found
        return lambda *args, **options: (gate(), found(*args, **options))[1]

    @contextmanager
    def slowed(self, wait, *methods):
        """Within the block, each of these methods first calls `wait`."""
        self.gates = dict.fromkeys(methods or ("correct", "confirm", "withdraw_correction"), wait)
        try:
            yield
        finally:
            self.gates = {}

    @contextmanager
    def holding(self, *methods):
        """Calls of these methods, by default the saves, wait until the block ends."""
        opened = threading.Event()
        try:
            with self.slowed(opened.wait, *methods):
                yield
        finally:
            opened.set()


@pytest.fixture(scope="module")
def served():
    for name in ("starlette", "uvicorn"):
        pytest.importorskip(name, reason="the ui extra is not installed")
    return Served()


@pytest.fixture(scope="module")
def shared_site(served):
    with closing(Site(served)) as found:
        yield found


@pytest.fixture
def site(tv, served, shared_site):
    served.vault = tv
    return shared_site


@pytest.fixture
def open_site(tv, served):
    """For a server with options of its own, or one that the test closes."""
    sites = []
    yield lambda **options: sites.append(Site(tv, **options)) or sites[-1]
    for each in sites:
        each.close()


@pytest.fixture
def bob(tv):
    return TableVault(tv.path, "bob")


@pytest.fixture
def build(tv):
    """Builds `labels` over numbered documents, at $0.25 a call. `genre` is nonfiction from `start` on."""
    module(
        tv,
        """
        import tablevault

        def genre(text, start, broken):
            tablevault.report_usage(cost=0.25)
            if (number := int(text.split()[1])) in broken:
                raise ValueError("no answer")
            return "nonfiction" if number >= start else "fiction"

        def summary(text):
            tablevault.report_usage(cost=0.25)
            return f"about {text}"
        """,
    )

    def build(rows=None, start=4, broken=(), **options):
        if rows is not None:
            write_docs(tv, rows)
        text = "<<docs.text[self.key]>>"
        columns = {
            "genre": call("work.genre", text=text, start=start, broken=list(broken)),
            "summary": call("work.summary", text=text),
        }
        return tv.build("labels", rows="docs", columns=columns, on_error="continue", **options)

    return build


@pytest.fixture
def label(tv):
    """Builds `labels` from four documents. The stand-in model calls all fiction, but refuses the last."""

    def answer(request):
        if "refuse" in request.prompt:
            return Error(400, "The stand-in refuses this one.")
        is_fact = "carefully" in request.prompt and "report" in request.prompt
        return dict.fromkeys(request.schema["properties"], "nonfiction" if is_fact else "fiction")

    def build(question="Fiction or not?"):
        genre = llm(
            f"{question}\n<<docs.text[self.key]>>",
            model="openai/stand-in",
            base_url=server.url,
            choices=["fiction", "nonfiction"],
            price={"input": 1000, "output": 1000},
        )
        return tv.build("labels", rows="docs", columns={"genre": genre}, on_error="continue")

    texts = ["A wolf spoke.", "A report on rain.", "A report on tax.", "Please refuse."]
    write(tv, "docs", {"name": ["a", "b", "c", "d"], "text": texts}, "name")
    with ModelServer(answer) as server:
        yield build


@pytest.fixture(scope="module")
def browser():
    """Chromium, or the Firefox that `TABLEVAULT_TEST_FIREFOX` names."""
    firefox = os.environ.get("TABLEVAULT_TEST_FIREFOX")
    path = shutil.which(firefox) if firefox else shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip(f"{firefox or 'Chromium'} is not on PATH")
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        if firefox:  # that channel drives an ordinary Firefox, by WebDriver BiDi
            found = driver.firefox.launch(executable_path=path, channel="moz-firefox")
        else:
            found = driver.chromium.launch(executable_path=path, args=QUIET)
        with closing(found):
            yield found


@pytest.fixture(scope="module")
def tabs(browser):
    """A new tab costs a second or more, so a file's tests share theirs."""
    with closing(browser.new_context()) as context:
        yield context


@pytest.fixture
def open_tab(tabs, site):
    """Tabs that fail their test on a script error, a broken content policy, or a request to elsewhere."""
    problems, own, used = [], [site.url], []
    watchers = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda line: "Content Security Policy" in line.text and problems.append(line.text),
        "request": lambda request: request.url.startswith(tuple(own)) or problems.append(request.url),
    }

    def open_tab(url=site.url):
        own.append(url)
        used.append(tab := tabs.pages[len(used)] if len(used) < len(tabs.pages) else tabs.new_page())
        for event, watcher in watchers.items():
            tab.on(event, watcher)
        return tab

    yield open_tab
    for tab in used:
        for event, watcher in watchers.items():
            tab.remove_listener(event, watcher)
        tab.goto(f"{site.url}static/icon.svg")
        tab.evaluate("sessionStorage.clear()")
    assert problems == []


@pytest.fixture
def page(open_tab):
    tab = open_tab()
    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.bring_to_front()
    return tab
