"""A real Jupyter kernel, on loopback."""

import json
import sys
from dataclasses import dataclass, field

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from support import cells, wait_until, write_docs

OPEN = "from tablevault import TableVault, call\ntv = TableVault('vault', author='alice')\ntv"
DEFINE = """
import asyncio
from support import note
SUFFIX = "!"
unrelated = 1

async def shout(text):
    await asyncio.sleep(0.1)
    return note(text).upper() + SUFFIX
"""
BUILD = "tv.build('out', rows='docs', columns={'loud': call(shout, text='<<docs.text[self.key]>>')});"


@dataclass
class Output:
    printed: str = ""
    stderr: str = ""
    shown: list = field(default_factory=list)
    """Every text that was displayed, also one that was then replaced."""
    left: dict = field(default_factory=dict)
    """What each display holds in the end."""
    html: str | None = None
    result: str | None = None
    error: str | None = None


class Notebook:
    def __init__(self, folder):
        spec = folder / "kernels" / "test"
        spec.mkdir(parents=True)
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        (spec / "kernel.json").write_text(json.dumps({"argv": command, "language": "python"}))
        specs = KernelSpecManager(kernel_dirs=[str(spec.parent)])
        self.kernel = KernelManager(kernel_name="test", kernel_spec_manager=specs, ip="127.0.0.1")
        self.kernel.start_kernel(cwd=str(folder))
        self._connect()

    def _connect(self):
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def restart(self):
        self.client.stop_channels()
        self.kernel.restart_kernel(now=True)
        self._connect()

    def start(self, cell):
        return self.client.execute(cell, stop_on_error=False)

    def finish(self, started):
        output = Output()
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != started:
                continue
            if kind == "stream" and content["name"] == "stdout":
                output.printed += content["text"]
            elif kind == "stream":
                output.stderr += content["text"]
            elif kind in ("display_data", "update_display_data"):
                output.shown.append(content["data"].get("text/plain", ""))
                output.left[content["transient"].get("display_id")] = output.shown[-1]
            elif kind == "execute_result":
                output.result, output.html = content["data"]["text/plain"], content["data"].get("text/html")
            elif kind == "error":
                output.error = f"{content['ename']}: {content['evalue']}"
            elif kind == "status" and content["execution_state"] == "idle":
                return output

    def run(self, cell):
        output = self.finish(self.start(cell))
        assert (output.error, output.stderr) == (None, "")
        return output


@pytest.fixture
def notebook(tmp_path, monkeypatch, calls):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = Notebook(tmp_path)
    yield notebook
    notebook.client.stop_channels()
    notebook.kernel.shutdown_kernel(now=True)


def test_a_session_in_a_notebook(tv, notebook, calls):
    write_docs(tv, 8)
    assert notebook.run(OPEN).result.endswith("as alice: 1 table (docs)>")
    notebook.run(DEFINE)

    # The cell runs inside the kernel's own event loop, which must be left as it is.
    loop = "l = asyncio.get_running_loop(); [id(l), type(l).run_forever, asyncio.run, sorted(vars(l))]"
    before = notebook.run(loop).result
    built = notebook.run(BUILD)
    assert notebook.run(loop).result == before
    assert any("out.loud: " in line and "/8 done, 0 reused, 0 failed" in line for line in built.shown)
    [summary] = filter(None, built.left.values())  # the line of progress has gone
    assert summary.startswith("out: succeeded") and summary.endswith("8 computed, 0 reused, 0 failed")
    assert len(calls.take()) == 8
    assert notebook.run("tv.plan('out')").result.startswith("Plan for out (base): 8 rows, 0 calls to make")

    notebook.run(DEFINE.replace("unrelated = 1", "unrelated = 2\n\n"))
    assert "nothing changed" in notebook.run(BUILD).shown[-1]
    notebook.restart()
    for cell in (OPEN, DEFINE):
        notebook.run(cell)
    assert "0 computed, 8 reused" in notebook.run(BUILD).shown[-1]
    assert calls.take() == []

    # A result that is displayed holds the summary, so that is not left above it too.
    notebook.run("SUFFIX = '?'")
    built = notebook.run(f"done = {BUILD.rstrip(';')}\ndone")
    assert (
        "8 computed, 0 reused" in built.html and "TEXT 0?" in built.html and built.result.startswith("'op_")
    )
    assert (built.printed, any(built.left.values())) == ("", False)
    assert notebook.run("done").html == built.html
    assert (cells(tv, "out")["loud"][0], len(calls.take())) == ("TEXT 0?", 8)


def test_the_stop_button_keeps_finished_calls_and_the_cell_goes_on_from_them(tv, notebook, calls, tmp_path):
    write_docs(tv, 4)
    notebook.run(OPEN)
    notebook.run(
        "import os, time\nfrom support import note\n"
        "def shout(text):\n"
        "    note(text)\n"
        "    while text == 'text 1' and not os.path.exists('go'):\n"
        "        time.sleep(0.01)\n"
        "    time.sleep(0.3)\n"
        "    return text.upper()\n"
    )
    started = notebook.start(BUILD)
    wait_until(lambda: len(calls.all()) == 2)
    notebook.kernel.interrupt_kernel()
    (tmp_path / "go").touch()
    assert notebook.finish(started).error.startswith("KeyboardInterrupt")
    assert [each.status for each in tv.get_active_processes().values()] == ["interrupted"]
    notebook.run(BUILD)
    assert calls.all() == ["text 0", "text 1", "text 2", "text 3"]
