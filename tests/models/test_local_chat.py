"""`llm` with a `local/` model, through llama.cpp itself. tests/manual runs the README with a real model."""

import os
import shutil
import socket
import sys
import threading

import numpy as np
import psutil
import pytest
from models.tiny_llama import HEAD, next_token_logprobs, serving_hub, tokenizer, write_llama

from tablevault import BuilderError, ExecutionError, ProcessError, TableVaultWarning, llm
from tablevault.models import local_chat
from tablevault.models.check import check_model
from tablevault.models.gguf_conversion import Conversion

LABELS = ["red", 'dark "green"', "blue"]
ENDLESS = {"ignore_eos": True, "grammar": 'root ::= "a"+'}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def convert(folder, target):
    Conversion(folder).write(sorted(folder.glob("*.safetensors")), target, lambda items, desc: items)


@pytest.fixture
def tiny(lab, tmp_path, monkeypatch):
    """The lab, with a model of random weights in the file tiny.gguf and in the folder llama."""
    monkeypatch.chdir(tmp_path)
    for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE"):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", str(tmp_path / name))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    write_llama(tmp_path / "llama")
    convert(tmp_path / "llama", tmp_path / "tiny.gguf")
    lab.fields = {"prompt": "<<docs.text[self.key]>>", "model": "local/./tiny.gguf", "choices": LABELS}
    lab.docs(3)
    return lab


@pytest.fixture
def downloads(tiny, tmp_path, monkeypatch):
    """The files that were fetched from a stand-in hub, on which every repository is the folder llama."""
    with serving_hub(tmp_path / "llama") as (url, sent):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        tiny.fields["model"] = "local/maker/tiny"
        yield sent


def test_even_random_weights_keep_to_choices_and_schema_and_cost_nothing(tiny):
    process = tiny.build(retries=0, max_cost=0.01, nthreads=2)
    assert (process.computed, process.cost) == (3, 0) and set(tiny.answers()) <= set(LABELS)
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    tiny.build(choices=None, schema=schema, retries=0)
    assert [list(map(type, each)) for each in tiny.answers()] == [[bool, bool]] * 3


def test_the_shared_start_is_computed_once(tiny):
    tiny.build(system="x" * 300)
    usages = [detail["reply"]["usage"] for detail in tiny.ledger()["detail"]]
    first, *rest = (each["prompt_tokens"] - each["prompt_tokens_details"]["cached_tokens"] for each in usages)
    assert first > 300 and max(rest) < 20


def test_a_prompt_that_is_too_long_fails_only_its_row(tiny):
    tiny.docs(["short", "x" * 600, "short too"])
    assert tiny.build(parameters={"n_ctx": 512}, on_error="continue").failed == 1
    assert [each is None for each in tiny.answers()] == [False, True, False]
    assert tiny.build().failed == 0
    tiny.docs(["x" * 1100])
    with pytest.raises(ExecutionError, match=r"has 1,\d+ tokens, and the context holds 1,024"):
        tiny.build()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"choices": None, "parameters": ENDLESS | {"max_completion_tokens": 3}}, "cut off at 3 tokens"),
        ({"choices": None, "parameters": ENDLESS}, "cut off"),
        ({"timeout": 1e-9, "retries": 0}, "not finished in 1e-09 s"),
        ({"parameters": {"temperature": "hot"}}, "temperature"),
        ({"model": "local/./absent.gguf"}, "No such file.*absent.gguf"),
        ({"model": "local/./llama/config.json"}, "could not load it as a chat model"),
        ({"model": "local/./vault"}, "no GGUF file"),
    ],
)
def test_a_failure_names_its_cause(tiny, fields, message):
    with pytest.raises(ExecutionError, match=message):
        tiny.build(**fields)


def test_a_servers_field_is_refused(tiny):
    with pytest.raises(BuilderError, match="base_url does not apply"):
        tiny.build(base_url=tiny.server.url)


def test_a_missing_extra_is_named_before_any_download(tiny, downloads, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ExecutionError, match=r'pip install "\.\[local-chat\]"'):
        tiny.build(on_error="continue")
    assert downloads == []


def test_text_files_are_read_and_an_image_fails_its_row(tiny, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/a.txt").write_text("x" * 300)
    (tmp_path / "files/b.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(30))
    with pytest.warns(TableVaultWarning, match="gave no text"):
        tiny.tv.ingest("files", "files")
    recipe = llm(**tiny.fields | {"prompt": "Colour?", "files": "<<files.artifact_name[self.key]>>"})
    with pytest.raises(ExecutionError, match=r"b\.png.*reads no PDF or image"):
        tiny.tv.build("out", rows="files", columns={"answer": recipe})
    assert tiny.ledger()["input_tokens"][0] > 300


@pytest.mark.parametrize("name", ["tiny.gguf", "llama"])
def test_weights_on_disk_count_by_content_and_not_by_place(tiny, tmp_path, name):
    tiny.build(model=f"local/./{name}")
    shutil.move(name, "moved")
    assert tiny.build(model="local/moved").computed == 0
    write_llama(tmp_path / ("moved" if name == "llama" else "llama"), seed=1)
    if name != "llama":
        convert(tmp_path / "llama", tmp_path / "moved")
    assert tiny.build(model="local/moved").computed == 3


def test_nothing_can_connect_to_a_loaded_model(tiny):
    def sockets():
        return {(each.family, each.laddr) for each in psutil.Process().net_connections("all") if each.laddr}

    before = sockets()
    model = local_chat._load(local_chat.ModelLocation("./tiny.gguf", None, "."), 256)
    ((family, path),) = sockets() - before
    assert family == socket.AF_UNIX and not os.path.exists(path)
    del model
    assert sockets() <= before


def test_a_pause_ends_an_answer_midway_and_a_resume_elsewhere_finds_the_file(tiny, monkeypatch):
    load, pausers = local_chat._load, []

    def load_and_pause(*arguments):
        pausers.append(threading.Thread(target=tiny.tv.pause_process, args=(tiny.id,)))
        pausers[0].start()
        context = local_chat.current_call("test")
        while not context.is_halting():
            pausers[0].join(0.01)
        return load(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ProcessError, match="paused"):
        patch.setattr(local_chat, "_load", load_and_pause)
        tiny.build()
    pausers[0].join()
    assert tiny.ledger().empty
    monkeypatch.chdir("llama")
    tiny.tv.resume_process(tiny.id)
    assert len(tiny.ledger()) == 3


def test_worker_processes_run_it_and_check_model_tries_it(tiny):
    tiny.tv.build("out", rows="docs", columns={"answer": llm(**tiny.fields)}, executor="processes")
    assert set(tiny.answers()) <= set(LABELS)
    found = check_model({"model": "local/./tiny.gguf", "parameters": {"max_tokens": 60}})
    assert found.endpoint == "this machine" and found.findings[1].works


def test_a_repository_is_downloaded_and_converted_once_with_progress(tiny, downloads, monkeypatch, capsys):
    every_step = local_chat._EVERY_FEW_SECONDS | {"delay": 0, "mininterval": 0}
    monkeypatch.setattr(local_chat, "_EVERY_FEW_SECONDS", every_step)
    tiny.build()
    shown = capsys.readouterr().err
    assert "safetensors: 100%" in shown and "Converting to GGUF:  50%" in shown and "\r" not in shown
    downloads.clear()
    assert tiny.build(force_execute=True).computed == 3
    assert (downloads, capsys.readouterr().err) == ([], "")


def test_a_conversion_that_failed_midway_is_done_again(tiny, downloads, monkeypatch):
    def fill_the_disk(writer):
        writer.close()
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ExecutionError, match="No space left"):
        patch.setattr("gguf.GGUFWriter.write_tensors_to_file", fill_the_disk)
        tiny.build()
    assert tiny.build().computed == 3


def test_one_gguf_of_a_repository_is_downloaded(tiny, downloads):
    for name in ("m-F16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-Q4_K_M.gguf"):
        shutil.copy("tiny.gguf", f"llama/{name}")
    tiny.build()
    assert downloads == ["listing", "m-Q4_K_M.gguf"]
    assert tiny.build(model="local/maker/tiny/m-F16.gguf").computed == 3
    with pytest.raises(ExecutionError, match=r"one of its files.*m-F16\.gguf, m-Q4_K_M\.gguf"):
        tiny.build(model="local/maker/tiny/m-Q2.gguf")


def test_every_shard_of_a_gguf_is_wanted():
    shards = ["q/m-Q8_0-00001-of-00002.gguf", "q/m-Q8_0-00002-of-00002.gguf"]
    names = [*shards, "m-F16.gguf"]
    assert local_chat._weights_among(names) == local_chat._weights_among(names, shards[1]) == shards


@pytest.mark.parametrize(
    ("config", "lacking", "message"),
    [
        ({"model_type": "gpt2"}, None, "only unquantized Llama-family"),
        ({"rope_scaling": {"type": "yarn"}}, None, "only unquantized Llama-family"),
        ({}, "tokenizer_config.json", "no chat template"),
        ({}, "tokenizer.json", "tokenizer.json is not like"),
    ],
)
def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(
    tiny, downloads, tmp_path, config, lacking, message
):
    write_llama(tmp_path / "llama", **config)
    if lacking:
        (tmp_path / "llama" / lacking).unlink()
    with pytest.raises(ExecutionError, match=message):
        tiny.build(on_error="continue")
    assert not any(name.endswith(".safetensors") for name in downloads)


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("smollm", ["hi", "1", "2"]), ("llama3", ["<s>", "hi", "12"]), ("llama2", ["<s>", "▁", "hi", "12"])],
)
def test_a_converted_model_computes_what_its_safetensors_do(tmp_path, family, tokens):
    frequencies, scaling = 100 ** -(np.arange(0, HEAD, 2) / HEAD), None
    if family == "llama3":
        scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
        scaling["original_max_position_embeddings"] = 32
        smooth = np.clip((32 * frequencies / (2 * np.pi) - 1) / 3, 0, 1)
        frequencies = (1 - smooth) * frequencies / 8 + smooth * frequencies
    weights = write_llama(tmp_path, family, rope_scaling=scaling)
    convert(tmp_path, tmp_path / "tiny.gguf")
    model = local_chat._load(local_chat.ModelLocation("./tiny.gguf", None, str(tmp_path)), 256)
    more = list(range(40, 80))
    one_letter = {"max_tokens": 1, "grammar": 'root ::= "h"'}  # half a character would get no logprobs
    reply = model.handle_completions({"prompt": ["hi12", *more], "logprobs": 20, **one_letter})
    ids = [*map(tokenizer(family)["model"]["vocab"].get, tokens), *more]
    assert reply["usage"]["prompt_tokens"] == len(ids)
    expected = next_token_logprobs(weights, ids, frequencies)
    likeliest = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert max(abs(each["logprob"] - expected[each["id"]]) for each in likeliest) < 0.15
