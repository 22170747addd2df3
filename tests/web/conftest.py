import http.client
import shutil
import threading
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import pytest
from model_server import Error, ModelServer
from support import write

from tablevault import llm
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
        return self._ask("GET", f"{path}?{urlencode(query)}", None, headers)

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


@pytest.fixture
def open_site(tv):
    for name in ("starlette", "jinja2", "uvicorn"):
        pytest.importorskip(name, reason="the ui extra is not installed")
    sites = []
    yield lambda **options: sites.append(Site(tv, **options)) or sites[-1]
    for each in sites:
        each.close()


@pytest.fixture
def site(open_site):
    return open_site()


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
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("Chromium is not on PATH")
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    with (
        playwright.sync_playwright() as driver,
        closing(driver.chromium.launch(executable_path=path, args=QUIET)) as found,
    ):
        playwright.expect.set_options(timeout=30_000)
        yield found


@pytest.fixture
def page(browser, site):
    """A tab that fails its test on a script error, a broken content policy, or a request to elsewhere."""
    problems = []
    with closing(browser.new_context()) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        tab.on("request", lambda request: request.url.startswith(site.url) or problems.append(request.url))
        yield tab
    assert problems == []
