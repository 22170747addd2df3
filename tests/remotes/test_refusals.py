"""What a bucket's refusals come to, from a server on loopback that gives the answers that it is told to."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from object_store import point_at, refused_deletion
from support import write_docs

from tablevault import StorageError
from tablevault.sharing.remote.remote import open_place

REQUESTS = {
    "get": lambda place: place.get("a", 1),
    "size": lambda place: place.size("a"),
    "list": lambda place: place.listing(),
    "put": lambda place: place.put("a", b"1"),
    "create": lambda place: place.put_if_absent("a", b"1"),
    "delete": lambda place: place.delete("a"),
}


def error(code):
    return f"<Error><Code>{code}</Code></Error>"


@pytest.fixture
def answers(monkeypatch):
    """A list of statuses with their bodies, which are given in turn. The last is given for ever."""
    waiting = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = waiting.pop(0) if len(waiting) > 1 else waiting[0]
            self.send_response_only(status)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", '"0"')
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body.encode())

        do_GET = do_HEAD = do_PUT = do_POST = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, server.server_port)
        yield waiting
        server.shutdown()


@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((409, error("ConditionalRequestConflict")), "answered a request with HTTP status 409"),
        ((400, error("ExpiredToken")), "the credentials for s3://vaults have expired"),
    ],
    ids=["conflict", "expired"],
)
def test_a_refusal_names_its_cause(answers, kind, answer, cause):
    answers.append(answer)
    with pytest.raises(StorageError, match=cause):
        REQUESTS[kind](open_place("s3://vaults"))


@pytest.mark.parametrize(("kind", "result"), [("put", None), ("create", True)])
def test_a_conflict_with_another_request_is_tried_again(answers, kind, result):
    answers += [(409, error("ConditionalRequestConflict")), (200, "")]
    place = open_place("s3://vaults")
    assert REQUESTS[kind](place) is result
    assert place.traffic.requests == 2


@pytest.mark.parametrize("answer", [(412, error("PreconditionFailed")), (409, error("BlobAlreadyExists"))])
def test_only_put_if_absent_takes_a_refusal_for_a_taken_key(answers, answer):
    answers.append(answer)
    place = open_place("s3://vaults")
    assert not place.put_if_absent("a", b"1")
    with pytest.raises(StorageError, match=f"HTTP status {answer[0]}"):
        place.put("a", b"1")


@pytest.mark.parametrize("answer", [(200, refused_deletion("a")), (403, error("AccessDenied"))])
def test_a_missing_right_to_delete_is_said_at_once(answers, answer):
    answers.append(answer)
    with pytest.raises(StorageError, match=r"was denied .* may delete from the bucket"):
        (place := open_place("s3://vaults")).delete("a")
    assert place.traffic.requests == 1


def test_a_file_that_is_gone_counts_as_deleted(answers):
    answers.append((404, error("BlobNotFound")))
    (place := open_place("s3://vaults")).delete("a")
    assert place.traffic.requests == 1


def test_the_push_of_a_forget_names_a_missing_right_to_delete_and_ends_once_it_is_given(tv, bucket):
    proxy = bucket.proxy()
    write_docs(tv, 3)
    tv.push(bucket.url)
    before = {each.key for each in open_place(bucket.url).listing("objects")}
    tv.forget("docs", [1])
    proxy.fault = lambda method, path: "refuse deletion" if path.endswith("?delete") else None
    with pytest.raises(StorageError, match="may delete from the bucket"):
        tv.push()
    proxy.fault = lambda method, path: None
    tv.push()
    assert before.isdisjoint(each.key for each in open_place(bucket.url).listing("objects"))


@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
def test_google_credentials_of_an_unsupported_type_are_named(tmp_path, monkeypatch, kind):
    (tmp_path / "key.json").write_text(json.dumps({"type": kind}), "utf-8")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", os.environ["AWS_ENDPOINT_URL"])
    with pytest.raises(StorageError, match=f'Google credentials of the type "{kind}" are not supported'):
        open_place("gs://vaults").listing()
