"""A real S3 server on loopback, and a proxy before it that can misbehave."""

import http.client
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import wait_until

KEY, SECRET, BUCKET = "made-up-key", "made-up-secret", "vaults"
_INSTALLED = Path(__file__).resolve().parents[1] / ".venv-servers" / "minio" / "bin"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def point_at(monkeypatch, port):
    """Give an endpoint and keys, and take away whatever could lead a client elsewhere."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_REGION", "us-east-1")


def refused_deletion(key):
    error = f"<Error><Key>{key}</Key><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
    return f"<DeleteResult>{error}</DeleteResult>"


@contextmanager
def running_minio(folder, if_missing=pytest.skip):
    """Gives the port of a server that has the bucket `BUCKET`."""
    program = shutil.which("minio", path=_INSTALLED) or shutil.which("minio")
    if program is None:
        if_missing("MinIO is not installed; run make minio")
    (folder / "data" / BUCKET).mkdir(parents=True)
    port = free_port()
    settings = {"HOME": str(folder), "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    settings |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    command = [program, "server", "data", "--address", f"127.0.0.1:{port}", "--quiet", "--certs-dir", "certs"]
    with open(folder / "output", "wb") as output:
        server = subprocess.Popen(command, cwd=folder, env=settings, stdout=output, stderr=output)

    def is_ready():
        assert server.poll() is None, (folder / "output").read_text()
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as client:
            client.request("GET", "/minio/health/cluster")
            return client.getresponse().status == 200

    try:
        wait_until(is_ready)
        yield port
    finally:
        server.kill()
        server.wait()


class Bucket:
    def __init__(self, port, folder, monkeypatch):
        self.url = f"s3://{BUCKET}/{folder}"
        self._port, self._monkeypatch, self._proxy = port, monkeypatch, None
        point_at(monkeypatch, port)

    def proxy(self):
        """Places that are opened from now on go through the proxy that this gives."""
        self._proxy = self._proxy or Proxy(self._port)
        point_at(self._monkeypatch, self._proxy.server_port)
        return self._proxy

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._proxy:
            self._proxy.shutdown()
            self._proxy.server_close()


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` chooses what happens to each request.

    It gives None, "drop" (the server never sees it), "lose reply", "cut reply" (half of the body arrives),
    "ignore condition" (a refused put-if-absent is reported as done), "refuse deletion" (as S3 does,
    inside a good reply), or a status to answer with.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream = upstream
        self.fault = lambda method, path: None
        self.requests, self.sizes = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def once(self, fault, method, part):
        """Apply `fault` to the next such request. The list that this gives is empty once it has."""
        waiting = [fault]

        def choose(seen, path):
            with suppress(IndexError):
                return waiting.pop() if seen == method and part in path else None

        self.fault = choose
        return waiting


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        if fault == "drop":
            return
        if isinstance(fault, int):
            return self.answer(fault, [("Content-Length", "0")], b"")
        if fault == "refuse deletion":
            refusal = refused_deletion(re.search("<Key>(.*?)</Key>", body.decode())[1]).encode()
            return self.answer(200, [("Content-Length", len(refusal))], refusal)
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)) as client:
            client.request(self.command, self.path, body, dict(self.headers))
            reply = client.getresponse()
            content = reply.read()
        self.server.sizes.append(len(body) + len(content))
        if fault == "ignore condition" and reply.status == 412:
            self.answer(200, [("ETag", '"0"'), ("Content-Length", "0")], b"")
        elif fault != "lose reply":
            headers = [
                each for each in reply.getheaders() if each[0] not in ("Transfer-Encoding", "Connection")
            ]
            self.answer(
                reply.status, headers, content[: len(content) // 2] if fault == "cut reply" else content
            )

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, content):
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in [*headers, ("Connection", "close")]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)
