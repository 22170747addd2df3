import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest
from support import cells, write, write_docs

from tablevault import TableVaultError
from tablevault.web.serve import serve

FIX = {"row": 0, "column": "text", "value": "fixed"}
HTML = {"Accept": "text/html"}


def test_every_route_needs_the_token(tv, site):
    write_docs(tv, 2)
    for path in ("/", "/history", "/tables/docs", "/static/base.css", "/wrong/", "/%C3%A9/"):
        answer = site.get(path)
        assert (answer.status, "token" in answer.text) == (403, True)
    assert site.get(urlsplit(site.url).path[:-2] + "/").status == 403
    assert site.post("/tables/docs/correct", **FIX).status == 403
    assert site.get().status == 200


def test_each_start_has_its_own_token(open_site):
    first, second = open_site(), open_site()
    assert second.get(urlsplit(first.url).path).status == 403


def test_a_foreign_host_or_origin_is_refused_even_with_the_token(tv, site):
    write_docs(tv, 1)
    foreign = [{"Host": name} for name in ("other.test", f"127.0.0.1.other.test:{site.port}", "")]
    foreign += [
        {"Origin": name} for name in ("http://other.test", "null", f"http://127.0.0.1:{site.port + 1}")
    ]
    for headers in foreign:
        assert site.get(headers=headers).status == 403
        assert site.post("tables/docs/correct", headers, **FIX).status == 403
    assert cells(tv, "docs")["text"] == ["text 0"]
    own = {"Host": f"localhost:{site.port}", "Origin": f"http://localhost:{site.port}"}
    assert site.post("tables/docs/correct", own, **FIX).status == 200


def test_read_only_offers_and_accepts_no_write(tv, open_site):
    write_docs(tv, 1)
    site, logged = open_site(read_only=True), len(tv.get_log())
    writes = [f"tables/docs/{name}" for name in ("correct", "confirm", "withdraw", "undo", "promote")]
    for path in [*writes, "operations/op/stop"]:
        answer = site.post(path, **FIX)
        assert (answer.status, "read-only" in answer.text) == (403, True)
    panel = site.get("tables/docs/cell", row=0, column="text")
    assert "text 0" in panel.text and "<form" not in panel.text
    assert len(tv.get_log()) == logged


def test_a_get_never_writes(tv, site):
    write_docs(tv, 1)
    assert site.get("tables/docs/correct", **FIX).status == 405
    assert cells(tv, "docs")["text"] == ["text 0"]


def test_artifacts_are_sent_inert_and_by_cell_only(tv, site, tmp_path):
    (folder := tmp_path / "files").mkdir()
    (folder / "a.html").write_text("<script>1</script>")
    (folder / "b.svg").write_text("<svg xmlns='http://www.w3.org/2000/svg'/>")
    (private := tmp_path / "private.txt").write_text("not in the vault")
    paths = [str(each) for each in sorted(folder.iterdir())]
    data = {"id": [0, 1], "file": paths, "path": [str(private)] * 2}
    write(tv, "files", data, "id", dtypes={"file": "artifact_string"})
    for row, kind in enumerate(["application/octet-stream", "image/svg+xml"]):
        headers = site.get("tables/files/artifact", row=row, column="file").headers
        assert headers["Content-Type"] == kind
        assert headers["Content-Disposition"].startswith("attachment")
        assert headers["Content-Security-Policy"].startswith("sandbox;")
        assert headers["X-Content-Type-Options"] == "nosniff"
    assert site.get("tables/files/artifact", row=0, column="path").status == 404
    assert site.post("tables/files/correct", row=0, column="file", value=private).status == 400
    assert site.get("static/../serve.py").status == 404


@pytest.mark.parametrize(
    ("path", "query", "status", "message"),
    [
        ("tables/doc", {}, 404, "Did you mean &#34;docs&#34;?"),
        ("tables/bare", {}, 404, "no instance yet"),
        ("tables/docs", {"instance": "gone"}, 404, "gone"),
        ("tables/docs/review", {"queue": "sampel"}, 400, "Did you mean &#34;sample&#34;?"),
        ("tables/docs", {"page": "-1"}, 400, "whole number"),
        ("tables/docs/cell", {"row": 9, "column": "text"}, 404, "no row 9"),
        ("tables/docs/compare", {}, 404, "nothing to compare"),
        ("nowhere", {}, 404, "no page"),
    ],
)
def test_a_bad_request_gets_a_readable_page(tv, site, path, query, status, message):
    write_docs(tv, 2)
    tv.create_table("bare")
    answer = site.get(path, HTML, **query)
    assert answer.status == status
    assert message in answer.text and "Back to the overview" in answer.text


@pytest.mark.parametrize(
    ("query", "status", "message"),
    [
        ({"sort": "txt"}, 404, "Did you mean &#34;text&#34;?"),
        ({"sort": "text", "order": "up"}, 400, "order cannot be"),
        ({"min.id": "many"}, 400, "holds numbers"),
        ({"min.id": "1,5"}, 400, "holds numbers"),
    ],
)
def test_a_bad_filter_is_named_above_the_rows_and_does_not_replace_them(tv, site, query, status, message):
    write_docs(tv, 2)
    answer = site.get("tables/docs", HTML, **query)
    assert answer.status == status
    assert message in answer.text and "text 1" in answer.text


def test_a_taken_port_is_named(tv, open_site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(TableVaultError, match=f"port {port} is taken"):
            serve(tv, port, open_browser=False)


def test_a_missing_extra_says_how_to_install_it(tv, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(TableVaultError, match=r'pip install "\.\[ui\]" in a clone'):
        serve(tv, open_browser=False)


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_the_command_prints_its_url_and_leaves_quietly_on_ctrl_c(tv, open_site):
    command = [sys.executable, "-c", "from tablevault.cli.main import main; main()"]
    command += ["--vault", str(tv.path), "ui", "--no-open", "--read-only"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with build_opener(ProxyHandler({})).open(url) as response:
                assert b"read-only" in response.read()
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.communicate()[1], server.returncode) == ("", 0)
