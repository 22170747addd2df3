"""How requests travel: how many at once, and through which proxies and certificates."""

import asyncio
import datetime as dt
import heapq
import ipaddress
import os
import random
import signal
import socket
import ssl
import subprocess
import threading
import time
from contextlib import suppress

import pytest
from model_server import Error, ModelServer
from support import sends_ctrl_c

import tablevault.models.sender as sending
from tablevault import ExecutionError
from tablevault.builders.context import CURRENT, CallContext
from tablevault.builders.loop import Loop
from tablevault.builders.spec import Setup
from tablevault.models.chat import LLMBuilder
from tablevault.models.sender import Sender, with_retries


def limits_against(monkeypatch, slots, requests):
    """The limit after each answer, from a simulated server with a queue and answers of varied length."""
    clock, draw = [0.0], random.Random(0)
    monkeypatch.setattr(sending, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(sending, "most_connections", lambda: 10_000)
    window, free, sent, limits = sending.Concurrency(8, 1000, is_fixed=False), [0.0] * slots, [], []
    for _ in range(requests):
        while window.in_flight < window.limit:
            window.in_flight += 1
            end = max(heapq.heappop(free), clock[0]) + draw.lognormvariate(0, 0.5)
            heapq.heappush(free, end)
            heapq.heappush(sent, (end, clock[0], window.in_flight))
        clock[0], start, load = heapq.heappop(sent)
        window.finish(start, load, clock[0] - start, is_overloaded=False)
        limits.append(window.limit)
    return limits


@pytest.mark.parametrize(("slots", "low", "high"), [(1, 1, 4), (48, 36, 100), (5000, 900, 1000)])
def test_the_limit_settles_near_what_the_server_can_do(monkeypatch, slots, low, high):
    late = limits_against(monkeypatch, slots, 10_000)[5000:]
    assert low <= sum(late) / len(late) <= high


def test_calls_in_flight_rise_to_a_rate_limit_and_fall_back(lab):
    loads = []

    def answer(request):
        loads.append(lab.server.in_flight)
        if loads[-1] > 20:
            return Error(429, headers={"retry-after-ms": "20"})
        time.sleep(0.3)

    lab.docs(200)
    lab.server.answer = answer
    assert lab.build(retries=0).computed == 200
    refused = sum(load > 20 for load in loads)
    assert 0 < refused < 40


def test_calls_in_flight_fall_for_a_server_that_answers_one_at_a_time(lab):
    turn, loads = threading.Lock(), []

    def answer(request):
        loads.append(lab.server.in_flight)
        with turn:
            time.sleep(0.02)

    lab.docs(250)
    lab.server.answer = answer
    assert lab.build().computed == 250
    assert sum(loads[-50:]) / 50 < 6


def test_calls_in_flight_need_no_thread_each(lab):
    together, names = threading.Barrier(100), set()

    def answer(request):
        if together.wait(60) == 0:
            names.update(each for each in threading.enumerate() if "process_request" not in each.name)

    before = threading.active_count()
    lab.docs(100)
    lab.server.answer = answer
    assert lab.build(nthreads=100).computed == 100
    assert len(names) - before < 40


@sends_ctrl_c
def test_a_second_ctrl_c_leaves_the_calls_in_flight_and_keeps_the_finished_ones(lab, capfd):
    over = threading.Event()
    lab.docs(6)
    lab.server.answer = lambda request: str(request.prompt < "doc 4" or over.wait(120))
    child = lab.spawn(nthreads=2)
    lab.server.wait_until(lambda: len(lab.server.requests) == 6)
    while child.poll() is None:
        child.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(5)
    over.set()
    assert "Unclosed" not in capfd.readouterr().err
    assert lab.build().reused == 4


def test_a_sender_works_without_a_builder_from_plain_and_async_code(server):
    fields = {"model": "openai/gpt-4o-mini", "base_url": server.url, "prompt": "", "changed_columns": ["a"]}
    spec, setup, loop = LLMBuilder(builder_type="LLMBuilder", **fields), Setup({}, os.getcwd()), Loop()
    errors = [Error(429, headers={"retry-after-ms": "1"})]
    server.answer = lambda request: errors.pop() if errors else "yes"
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Well?"}]}

    async def ask():
        CURRENT.set(CallContext(None, None, lambda: False))
        reply = await with_retries(lambda: sender.send(lambda to: to.ask("/chat/completions", body), 1), 0)
        return reply["choices"][0]["message"]["content"]

    with setup.cleanup:
        setup.cleanup.callback(loop.close)
        sender = Sender(spec, setup)
        assert [loop.awaited(ask()), asyncio.run(ask())] == ["yes", "yes"]
    assert len(server.requests) == 3


@pytest.fixture
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variable", "exempt"),
    [
        ("HTTP_PROXY", ""),
        ("ALL_PROXY", ""),
        ("HTTP_PROXY", "a.test, 127.0.0.1"),
        ("HTTP_PROXY", "127.0.0.0/8"),
    ],
)
def test_a_proxy_is_used_unless_the_host_is_exempt(lab, no_proxies, monkeypatch, variable, exempt):
    lab.docs(2)
    with ModelServer() as proxy:
        monkeypatch.setenv(variable, proxy.url.removesuffix("/v1").replace("//", "//ada:made-up@"))
        monkeypatch.setenv("NO_PROXY", exempt)
        lab.build()
    assert (len(proxy.requests), len(lab.server.requests)) == ((0, 2) if exempt else (2, 0))
    for request in proxy.requests:
        assert request.path == f"{lab.server.url}/chat/completions" and request.headers["proxy-authorization"]


def test_a_proxys_refusal_does_not_show_its_password(lab, no_proxies, monkeypatch):
    lab.docs(1)
    with ModelServer() as proxy:  # it has no CONNECT
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.removesuffix("/v1").replace("//", "//ada:made-up@"))
        with pytest.raises(ExecutionError, match="501") as caught:
            lab.build(base_url=lab.server.url.replace("http:", "https:"), retries=0)
    assert "made-up" not in str(caught.value)


def test_a_socks_proxy_is_used(lab, no_proxies, monkeypatch):
    def serve():
        with listener.accept()[0] as client:
            for reply in (b"\5\0", b"\5\0\0\1" + bytes(6)):  # no password; connected
                client.recv(99)
                client.sendall(reply)
            proxy._http.finish_request(client, ("127.0.0.1", 0))

    lab.docs(1)
    with ModelServer() as proxy, socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        monkeypatch.setenv("ALL_PROXY", f"socks5h://127.0.0.1:{listener.getsockname()[1]}")
        lab.build()
    assert (len(proxy.requests), len(lab.server.requests)) == (1, 0)


def test_a_certificate_is_checked_and_may_be_ones_own(lab, no_proxies, monkeypatch, tmp_path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), dt.datetime.now(dt.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), dt.timedelta(1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = draft.add_extension(host, critical=False).sign(key, hashes.SHA256())
    pem, path = serialization.Encoding.PEM, tmp_path / "own.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + secret)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(path)
    lab.docs(1)
    with ModelServer(tls=tls) as server:
        with pytest.raises(ExecutionError, match="CERTIFICATE_VERIFY_FAILED"):
            lab.build(base_url=server.url, retries=0)
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        assert lab.build(base_url=server.url).computed == 1
