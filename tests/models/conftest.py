import json
import os
import subprocess
import sys

import pandas as pd
import pytest
from model_server import ModelServer

from tablevault import TableVault, llm
from tablevault.models.services import SERVICES

MODELS = {"openai": "openai/gpt-4o-mini", "anthropic": "anthropic/claude-haiku-4-5"}

_CHILD = """
import json, signal, sys
from tablevault import TableVault, llm
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell job ignores it
folder, process_id, fields = sys.argv[1:]
columns = {"answer": llm(**json.loads(fields))}
TableVault(folder, author="alice").build("out", rows="docs", columns=columns, process_id=process_id)
"""


@pytest.fixture(autouse=True)
def no_live_provider(monkeypatch):
    prefixes = (*(f"{name.upper()}_" for name in SERVICES), "AWS_", "GOOGLE_", "CLOUD_ML_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(params=MODELS)
def provider(request):
    return request.param


@pytest.fixture
def tv(tmp_path):
    return TableVault(tmp_path / "vault", author="alice", progress=False)


class Lab:
    """A vault with a table `docs` of texts "doc 0", "doc 1", ..., and a model that makes `out` of it."""

    def __init__(self, tv, folder, server, provider):
        self.tv, self.folder, self.server = tv, folder, server
        self.fields = {"prompt": "<<docs.text[self.key]>>", "model": MODELS[provider], "base_url": server.url}
        self.children = []
        self.id = None

    def docs(self, texts):
        texts = [f"doc {n}" for n in range(texts)] if isinstance(texts, int) else texts
        self.tv.ingest("docs", pd.DataFrame({"id": range(len(texts)), "text": texts}), primary_key="id")

    def build(self, columns="answer", **fields):
        """`fields` are those of `llm` and of `build`. Gives the finished process."""
        names = ("max_cost", "on_error", "force_execute")
        options = {name: fields.pop(name) for name in names if name in fields}
        self.id = self.tv.generate_process_id()
        recipe = llm(**self.fields | fields)
        self.tv.build("out", rows="docs", columns={columns: recipe}, process_id=self.id, **options)
        return self.process

    def draft(self, **fields):
        index = {
            "builder_type": "IndexBuilder",
            "changed_columns": ["id"],
            "primary_key": ["id"],
            "python_function": "create_data_table_from_table",
            "code_module": "table_generation",
            "arguments": {"df": "<<docs.{id}>>"},
        }
        answer = {"builder_type": "LLMBuilder", "changed_columns": ["answer"], **self.fields, **fields}
        self.tv.create_table("out", exist_ok=True)
        self.tv.create_instance("out")
        for name, builder in (("rows", index), ("answer", answer)):
            self.tv.create_builder_file("out", name, text=json.dumps(builder))

    def spawn(self, **fields):
        """Start the same build in another process."""
        self.id = self.tv.generate_process_id()
        arguments = [str(self.folder), self.id, json.dumps(self.fields | fields)]
        self.children.append(subprocess.Popen([sys.executable, "-c", _CHILD, *arguments]))
        return self.children[-1]

    @property
    def process(self):
        return self.tv.get_process(self.id)

    def answers(self, column="answer"):
        return self.tv.get_arrow("out")[column].to_pylist()

    def prompts(self):
        return [request.prompt for request in self.server.requests]

    def ledger(self):
        """The model's calls, oldest first, with `detail` as a dict."""
        calls = self.tv.sql("select * from _calls where requested_model is not null order by time")
        return calls.assign(detail=calls["detail"].map(json.loads))


def _lab(*arguments):
    lab = Lab(*arguments)
    yield lab
    for child in lab.children:
        child.kill()
        child.wait()


@pytest.fixture
def lab(tv, tmp_path, server):
    yield from _lab(tv, tmp_path / "vault", server, "openai")


@pytest.fixture
def both(tv, tmp_path, server, provider):
    """The same, once for each provider."""
    yield from _lab(tv, tmp_path / "vault", server, provider)
