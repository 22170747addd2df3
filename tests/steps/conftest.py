import textwrap

import pytest
from model_server import calling
from support import module, write_docs

from tablevault import call

FORMATS = {
    "chat": {"model": "openai/gpt-4o-mini"},
    "responses": {"model": "openai/gpt-4o-mini", "api": "responses"},
    "anthropic": {"model": "anthropic/claude-haiku-4-5"},
}


@pytest.fixture(params=FORMATS)
def any_model(request, server):
    return {**FORMATS[request.param], "base_url": server.url}


@pytest.fixture
def asked(server):
    """The prompts since the last time."""

    def take():
        prompts = [each.prompt for each in server.requests]
        server.requests.clear()
        return prompts

    return take


@pytest.fixture
def run(tv, calls, model):
    """Builds `out` from three docs with the function `f` of some code, in which `M` is the model."""
    write_docs(tv, dict(enumerate("abc")))

    def build(code, fields=None, model=model, **options):
        lead = f"import os\nfrom tablevault import ask, ask_async, step\nM = {model!r}\n"
        module(tv, lead + textwrap.dedent(code))
        tv.build("out", rows="docs", columns={"y": call("work.f").options(**fields or {})}, **options)
        return tv["out"].y.tolist()

    return build


@pytest.fixture
def agent(server):
    """The model calls `look` twice, and then answers with the results."""

    def answer(request):
        if len(request.results) < 2:
            return calling("look", word=f"{request.question}{len(request.results)}")
        return " ".join(request.results)

    server.answer = answer
