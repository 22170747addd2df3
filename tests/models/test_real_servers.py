"""llama.cpp and Ollama themselves, with a small real model. `make test-servers` installs and runs this."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from pydantic import BaseModel

from tablevault import embed

FOLDER = Path(os.environ.get("TABLEVAULT_TEST_SERVERS", "")).absolute()
WEIGHTS = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONTEXT = 512
CHOICES = ["fiction", "nonfiction"]
# Model-written samples.
TEXTS = ["Once upon a time a fox spoke to the king.", "Water boils at 100 degrees at sea level."]
TOO_LONG = "The fox ran far. " * 300
FORM = "Text: {}\nIn one word, fiction or nonfiction:"
QUESTION = FORM.format("<<docs.text[self.key]>>")
EXAMPLES = [
    {"input": FORM.format("A dragon slept."), "output": "fiction"},
    {"input": FORM.format("Paris is in France."), "output": "nonfiction"},
]

pytestmark = [
    pytest.mark.skipif("TABLEVAULT_TEST_SERVERS" not in os.environ, reason="run make test-servers"),
    pytest.mark.timeout(1800),
]


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


@contextmanager
def serving(command, ready, environment=None):
    """Run a server, from the moment that its log says `ready`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    process, log = subprocess.Popen(command, env=environment, **pipes), []
    try:
        while not log or not re.search(ready, log[-1]):
            log.append(process.stdout.readline())
            assert log[-1], "".join(log)
        threading.Thread(target=process.stdout.read, daemon=True).start()
        yield
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def ollama():
    """Ollama's address. It converts the weights itself, the first time."""
    program, host = FOLDER / "ollama/bin/ollama", f"127.0.0.1:{free_port()}"
    settings = {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    environment = {"PATH": os.environ["PATH"], "HOME": str(FOLDER), **settings}
    with serving([program, "serve"], "Listening on", environment):
        if subprocess.run([program, "show", "smol"], env=environment, capture_output=True).returncode:
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            from huggingface_hub import hf_hub_download

            for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
                hf_hub_download(WEIGHTS, name, local_dir=FOLDER / "weights")
            (FOLDER / "Modelfile").write_text("FROM ./weights\nPARAMETER num_thread 2\n")
            create = [program, "create", "smol", "--quantize", "q8_0", "-f", FOLDER / "Modelfile"]
            subprocess.run(create, env=environment, check=True)
        yield f"http://{host}"


@pytest.fixture(scope="module")
def llama(ollama):
    """llama.cpp's address. It serves the file that Ollama made."""
    with urllib.request.urlopen(f"{ollama}/api/show", b'{"model": "smol"}') as reply:
        weights = re.search("^FROM (.*)", json.load(reply)["modelfile"], re.M)[1]
    port = free_port()
    options = f"--alias smol --host 127.0.0.1 --port {port} -c {CONTEXT} --parallel 1 --poll 0".split()
    with serving([FOLDER / "llama/bin/llama-server", "-m", weights, *options], "listening on"):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(
    params=["ollama/ollama", "ollama/openai", "llama/openai", "llama/anthropic", "llama/responses"]
)
def fields(request):
    """Each server, through each of the protocols that it speaks."""
    server, route = request.param.split("/")
    model = {"model": "openai/smol", "api": route} if route == "responses" else {"model": f"{route}/smol"}
    limit = "max_output_tokens" if route == "responses" else "max_tokens"
    return model | {
        "base_url": f"{request.getfixturevalue(server)}/v1",
        "parameters": {limit: 48, "temperature": 0},
        "nthreads": 1,
    }


def test_labels_are_valid_counted_and_reused(lab, fields):
    lab.docs(TEXTS)
    fields |= {"prompt": QUESTION, "choices": CHOICES, "examples": EXAMPLES}
    assert lab.build(**fields).computed == 2
    assert set(lab.answers()) <= set(CHOICES)
    assert (lab.ledger()[["input_tokens", "output_tokens"]] > 0).all(axis=None)
    assert lab.build(**fields).computed == 0


class Person(BaseModel):
    name: str
    age: float


def test_a_schema_fills_typed_columns(lab, fields):
    lab.docs(["Ada is 36 years old."])
    examples = [{"input": "As JSON: Bo is 7 years old.", "output": {"name": "Bo", "age": 7}}]
    fields |= {"prompt": "As JSON: <<docs.text[self.key]>>", "schema": Person, "examples": examples}
    lab.build(("name", "age"), **fields)
    assert repr(lab.tv.get_arrow("out").to_pylist()) == repr([{"id": 0, "name": "Ada", "age": 36.0}])


def test_a_prompt_past_the_context_fails_its_row_and_names_the_size(lab, fields):
    lab.docs([TOO_LONG, TEXTS[0]])
    lab.build(**fields, prompt=QUESTION, choices=CHOICES, examples=EXAMPLES, on_error="continue")
    assert lab.answers()[0] is None and lab.answers()[1] in CHOICES
    error = lab.ledger()["error"][0]
    assert "context" in error and str(CONTEXT) in error


def test_examples_that_ollama_leaves_out_fail_the_row(lab, ollama):
    lab.docs(TEXTS[:1])
    examples = [{"input": TOO_LONG, "output": "fiction"}]
    lab.build(model="ollama/smol", base_url=ollama, choices=CHOICES, examples=examples, on_error="continue")
    assert lab.answers() == [None]
    assert f"context of {CONTEXT} tokens" in lab.ledger()["error"][0]


def test_a_long_prompt_that_fits_is_answered(lab, ollama):
    lab.docs(["The fox ran far. " * 40])
    process = lab.build(
        model="ollama/smol", base_url=ollama, choices=CHOICES, examples=EXAMPLES, max_cost=0.01
    )
    assert (lab.answers()[0] in CHOICES, process.cost) == (True, 0)


def test_ollama_embeds(lab, ollama):
    lab.docs(TEXTS)
    vector = embed("<<docs.text[self.key]>>", model="ollama/smol", base_url=ollama)
    lab.tv.build("out", rows="docs", columns={"answer": vector})
    first, second = lab.answers()
    assert len(first) == 960 and first != second


def test_check_model_passes_ollama(ollama):
    command = [sys.executable, "-m", "tablevault", "check-model", "ollama/smol"]
    command += ["--field", 'parameters={"temperature": 0}']
    done = subprocess.run(command, env={**os.environ, "OLLAMA_HOST": ollama}, capture_output=True, text=True)
    print(done.stdout)
    assert (done.returncode, done.stdout.count(" ok ")) == (0, 5), done.stderr
