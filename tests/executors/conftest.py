"""Ray's tests run only in the pytest that test_ray.py starts, inside a namespace of its own."""

import os
import textwrap

import pytest
from support import Calls

IS_RAY_RUN = "TABLEVAULT_TEST_RAY" in os.environ
collect_ignore = [] if IS_RAY_RUN else ["test_ray_local.py", "test_ray_nodes.py"]

PREAMBLE = """
import asyncio, json, os, time

def note(value):
    with open(os.path.join(SHARED, "calls.jsonl"), "a") as file:
        file.write(json.dumps(value) + "\\n")
    return value

def is_open():
    return os.path.exists(os.path.join(SHARED, "gate"))

def pass_gate():
    while not is_open():
        time.sleep(0.01)
"""


class Work(Calls):
    """The vault's module, the calls that it notes, and a gate that it can wait at.

    Workers that started before the test did not inherit its environment, so the paths are in the code.
    """

    def __init__(self, tv, shared):
        shared.mkdir()
        super().__init__(shared / "calls.jsonl")
        self._tv, self.shared = tv, shared

    def define(self, text):
        text = f"SHARED = {str(self.shared)!r}\n{PREAMBLE}\n{textwrap.dedent(text)}"
        self._tv.create_code_module("work", text=text)

    def open_gate(self):
        (self.shared / "gate").touch()


@pytest.fixture
def work(tv, tmp_path):
    work = Work(tv, tmp_path / "shared")
    yield work
    work.open_gate()


@pytest.fixture(params=["ray"] if IS_RAY_RUN else [None, "processes"])
def executor(request):
    return request.param
