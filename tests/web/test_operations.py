"""Watching, pausing, resuming and stopping a run from the page."""

import os
import signal
import subprocess
import sys
import threading
from urllib.request import ProxyHandler, build_opener

import pandas as pd
import pytest
from browsing import CHOSEN, VALUE, expect
from model_server import ModelServer
from support import column, draft, module, wait_until, write_docs

from tablevault import BudgetError, call, llm

WAITING = """
import support, tablevault
def wait(text):
    support.gate.acquire(timeout=60)
    tablevault.report_usage(cost=1)
"""


@pytest.fixture
def gate(tv, monkeypatch):
    """A draft of `slow`, each of whose calls waits for one release."""
    gate = threading.Semaphore(0)
    monkeypatch.setattr("support.gate", gate, raising=False)  # by name: a vault may have imported it anew
    write_docs(tv, 5000)
    module(tv, WAITING)
    draft(tv, "slow", waited=column("waited", "wait", nthreads=1))
    yield gate
    gate.release(5000)


def let_halt(tv, process_id, gate):
    """An execution notices a request after a moment, so it may have begun another call by then."""
    wait_until(lambda: gate.release() or tv.get_process(process_id).status != "running")


def test_an_operation_is_watched_paused_resumed_and_stopped(tv, open_site, open_tab, gate):
    site = open_site()
    page = open_tab(site.url)
    page.goto(site.url)
    process_id = tv.execute_instance("slow", background=True)
    expect(page.locator("#operations")).to_contain_text("0 of 5,000 calls")
    gate.release()
    expect(page.locator("#operations")).to_contain_text("1 of 5,000 calls")
    expect(page.locator("#spend")).to_have_text("$1.00")
    expect(page.locator("[data-way=column] tbody")).to_have_text("slow.waited $1.00")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#operations .badge")).to_have_text("pausing")  # its second call hangs
    let_halt(tv, process_id, gate)
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#operations .badge")).to_have_text("running")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Stop").click()
    let_halt(tv, process_id, gate)
    expect(page.locator("#operations")).to_contain_text("Nothing is running")
    assert tv.get_process(process_id).status == "stopped"
    assert site.post(f"operations/{process_id}/resume").status == 409


def test_an_open_overview_follows_the_vault_and_keeps_the_cap_that_is_typed(
    tv, bob, build, open_site, open_tab
):
    site = open_site()
    page = open_tab(site.url)
    build(10)
    build(10, version="short")
    write_docs(tv, 1, "spare")
    with pytest.raises(BudgetError):
        build(start=1, version="long", max_cost=0.5)
    (process_id,) = tv.get_active_processes()
    page.goto(site.url)
    page.get_by_label("New cap").fill("1")
    bob.promote("labels", "short")
    expect(page.locator("#tables tr:has(.badge.on)")).to_contain_text("short")
    bob.build("copy", rows="spare")
    expect(page.locator(".graph .name")).to_have_count(4)
    bob.delete_table("spare")
    expect(page.locator("tr", has_text="copy").locator(".wide .badge")).to_have_text("cannot be checked")
    page.keyboard.type(".25\n")
    expect(page.locator("#operations .notice")).to_contain_text("$1.25")
    assert tv.get_process(process_id).status == "paused"


def test_closing_the_page_pauses_what_it_resumed(tv, open_site, gate):
    site = open_site()

    def halt_by(action):
        waiting = threading.Thread(target=action)
        waiting.start()
        let_halt(tv, process_id, gate)
        waiting.join()

    process_id = tv.execute_instance("slow", background=True)
    halt_by(lambda: tv.pause_process(process_id))
    assert site.post(f"operations/{process_id}/resume", max_cost="lots").status == 400
    assert site.post(f"operations/{process_id}/resume", max_cost="$2").status == 200
    halt_by(site.close)
    assert tv.get_process(process_id).status == "paused"


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGTERM")
def test_sigterm_pauses_what_the_page_resumed(tv, calls):
    write_docs(tv, 50)
    module(
        tv,
        """
        import tablevault, support
        def ask(text):
            tablevault.report_usage(cost=1)
            if support.os.environ.get("UNTIL_PAUSED"):
                vault = tablevault.TableVault(support.os.environ["UNTIL_PAUSED"], "watcher")
                (process_id,) = vault.get_active_processes()
                support.wait_until(lambda: vault.get_process(process_id).request)
        """,
    )
    with pytest.raises(BudgetError):
        tv.build(
            "t", rows="docs", columns={"a": call("work.ask", text="<<docs.text[self.key]>>")}, max_cost=1
        )
    (process_id,) = tv.get_active_processes()
    command = [sys.executable, "-m", "tablevault", "--vault", str(tv.path), "ui", "--no-open"]
    environment = os.environ | {"UNTIL_PAUSED": str(tv.path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = server.stdout.readline().split()[-1]
            build_opener(ProxyHandler({})).open(
                f"{url}operations/{process_id}/resume", b"max_cost=100"
            ).close()
        finally:
            server.send_signal(signal.SIGTERM)
    assert (server.returncode, tv.get_process(process_id).status) == (0, "paused")


def test_resuming_with_no_api_key_says_so_and_leaves_the_run_paused(tv, open_site, open_tab, monkeypatch):
    site = open_site()
    page = open_tab(site.url)
    write_docs(tv, 8)
    monkeypatch.setenv("STAND_IN_KEY", "made-up")
    with ModelServer() as server:
        options = {
            "base_url": server.url,
            "api_key_env": "STAND_IN_KEY",
            "price": {"input": 1e6, "output": 0},
        }
        said = llm("<<docs.text[self.key]>>", model="openai/stand-in", **options)
        with pytest.raises(BudgetError):
            tv.build("t", rows="docs", columns={"said": said}, max_cost=1)
        (process_id,) = tv.get_active_processes()
        monkeypatch.delenv("STAND_IN_KEY")
        page.goto(site.url)
        page.get_by_label("New cap").fill("1000")
        page.get_by_role("button", name="Resume").click()
        expect(page.locator("#operations")).to_contain_text("set the environment variable STAND_IN_KEY")
        expect(page.locator("#operations .badge")).to_have_text("paused")
        monkeypatch.setenv("STAND_IN_KEY", "made-up")
        assert tv.get_process(tv.resume_process(process_id)).status == "succeeded"


@pytest.mark.filterwarnings("ignore:.*now fails")
def test_a_correction_that_breaks_a_check_is_saved_and_the_page_says_so(tv, site, page):
    tv.ingest("bills", pd.DataFrame({"id": [7], "amount": [1]}), primary_key="id", checks="amount > 0")
    page.goto(f"{site.url}tables/bills?row=0&column=amount")
    page.locator(VALUE).fill("-5")
    page.locator(VALUE).press("Enter")
    expect(page.locator("#problems")).to_have_text(
        "Saved, and readers get it, but bills fails a check: amount > 0"
    )
    page.get_by_text("Table bills fails 1 check").click()
    expect(page.locator(".faults td")).to_have_text(["7", "-5"])
    assert tv["bills"].amount.tolist() == [-5]
    page.locator(CHOSEN).press("Control+z")
    expect(page.locator(".checks, .problem")).to_have_count(0)
