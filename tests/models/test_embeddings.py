"""`embed`, from a server and from local weights."""

import json
import os
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
from model_server import DIMENSIONS, Error, Reply, vector_of

from tablevault import BuilderError, ExecutionError, TableVaultWarning, embed
from tablevault.models.embedding import EmbeddingBuilder
from tablevault.models.local import ModelLocation

WORDS = ["[UNK]", "cat", "dog", "fish"]


def build(lab, on_error="fail", **fields):
    served = {"model": "openai/text-embedding-3-small", "base_url": lab.server.url}
    recipe = embed("<<docs.text[self.key]>>", **fields if "model" in fields else served | fields)
    return lab.tv.get_process(lab.tv.build("out", rows="docs", columns={"v": recipe}, on_error=on_error))


def test_vectors_are_batched_cached_by_row_and_fixed_size_float32(lab):
    lab.docs(10)
    process = build(lab, batch_size=4, parameters={"dimensions": DIMENSIONS})
    kind = lab.tv.get_arrow("out")["v"].type
    assert (kind.value_type, kind.list_size) == (pa.float32(), DIMENSIONS)
    assert lab.answers("v") == [vector_of(f"doc {n}") for n in range(10)]
    assert sorted(len(request.texts) for request in lab.server.requests) == [2, 4, 4]
    tokens = sum(given for given, _ in lab.server.billed)
    assert process.cost == pytest.approx(tokens * 0.02 / 1e6)
    assert lab.ledger()["input_tokens"].sum() == tokens
    assert "data" not in lab.ledger()["detail"][0]["reply"]
    lab.docs(12)
    build(lab, batch_size=7, parameters={"dimensions": DIMENSIONS})
    assert [request.texts for request in lab.server.requests[3:]] == [["doc 10", "doc 11"]]


def test_null_or_blank_text_gives_a_null_vector(lab):
    lab.docs([None, "cat", " "])
    build(lab)
    assert (lab.answers("v"), lab.prompts()) == ([None, vector_of("cat"), None], ["cat"])


def test_a_text_that_is_refused_fails_only_its_row(lab):
    lab.docs(8)
    lab.server.answer = lambda request: Error(400, "Too long.") if "doc 5" in request.texts else None
    assert build(lab, on_error="continue").failed == 1
    assert lab.answers("v") == [None if n == 5 else vector_of(f"doc {n}") for n in range(8)]
    with pytest.raises(ExecutionError, match=r"row 5: http\S+ answered 400: Too long"):
        build(lab)


@pytest.mark.parametrize("is_paused", [False, True])
def test_the_paid_half_of_a_split_request_is_kept(lab, is_paused):
    slow_down = Error(429, headers={"retry-after": "0"})
    errors = [Error(429, code="insufficient_quota")] if is_paused else [slow_down, slow_down]

    def answer(request):
        if len(request.texts) > 2:
            return Error(400, "Too many tokens.")
        return errors.pop() if errors and "doc 2" in request.texts else None

    lab.docs(4)
    lab.server.answer = answer
    if is_paused:
        with pytest.raises(ExecutionError, match="out of credit"):
            build(lab)
    build(lab)
    assert (lab.answers("v"), len(lab.server.billed)) == ([vector_of(f"doc {n}") for n in range(4)], 2)


def test_a_text_that_always_gets_a_500_fails_only_its_row(lab):
    lab.docs(4)
    lab.server.answer = lambda request: Error(500) if "doc 2" in request.texts else None
    process = build(lab, "continue", retries=1)
    assert (process.computed, process.failed) == (3, 1)
    lab.server.requests.clear()
    assert build(lab, "continue", retries=0).reused == 3
    assert lab.prompts() == ["doc 2"]


def test_a_server_that_is_down_is_not_searched_for_a_bad_text(lab):
    lab.docs(32)
    lab.server.answer = lambda request: Error(500)
    assert build(lab, "continue", retries=0).failed == 32
    assert len(lab.server.requests) == 2


def test_usage_that_a_server_leaves_out_is_estimated_under_a_cap(lab):
    lab.docs(["x" * 400] * 3)
    lab.server.answer = lambda request: Reply(extra={"usage": None})
    recipe = embed(
        "<<docs.text[self.key]>>", model="gemini/gemini-embedding-001", base_url=lab.server.url, batch_size=1
    )
    with pytest.warns(TableVaultWarning, match="estimated") as caught:
        process = lab.tv.get_process(lab.tv.build("out", rows="docs", columns={"v": recipe}, max_cost=1))
    ours = [each for each in caught if each.category is TableVaultWarning]
    assert (process.computed, len(ours)) == (3, 1) and process.cost > 0
    calls = lab.ledger()
    assert calls["input_tokens"].tolist() == [100] * 3 and calls["detail"][0]["usage_estimated"]


def test_a_reply_with_too_few_vectors_is_retried(lab):
    replies = [Reply(raw=b'{"data": [{"index": 0, "embedding": [1.0]}]}'), None]
    lab.docs(2)
    lab.server.answer = lambda request: replies.pop(0)
    build(lab)
    assert lab.answers("v") == [vector_of("doc 0"), vector_of("doc 1")]


def field(number, value):
    """One field of a protocol buffer. Sizes here stay under 2**14."""
    if isinstance(value, int):
        return bytes([number << 3, value])
    data = value.encode() if isinstance(value, str) else value
    size = [len(data)] if len(data) < 128 else [len(data) % 128 + 128, len(data) // 128]
    return bytes([number << 3 | 2, *size]) + data


def write_model(folder, table):
    """An ONNX model that looks each word up in `table`."""
    pytest.importorskip("onnxruntime")
    pytest.importorskip("tokenizers")

    def port(name, kind):
        return field(1, name) + field(2, field(1, field(1, kind)))

    node = field(1, "table") + field(1, "input_ids") + field(2, "states") + field(4, "Gather")
    sizes = b"".join(field(1, size) for size in table.shape)
    tensor = sizes + field(2, 1) + field(8, "table") + field(9, table.astype("<f4").tobytes())
    graph = field(1, node) + field(2, "g") + field(5, tensor)
    graph += field(11, port("input_ids", 7)) + field(12, port("states", 1))
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    (folder / "onnx/model.onnx").write_bytes(field(1, 8) + field(7, graph) + field(8, field(2, 13)))
    model = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_short_sighted_model(folder):
    """It reads three tokens at once, and the first is always [UNK]."""
    write_model(folder, np.eye(4))
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 3}')
    single = [{"SpecialToken": {"id": "[UNK]", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template = {"single": single, "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}]}
    template["special_tokens"] = {"[UNK]": {"id": "[UNK]", "ids": [0], "tokens": ["[UNK]"]}}
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["post_processor"] = {"type": "TemplateProcessing", **template}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def test_local_vectors_are_pooled_cut_and_of_unit_length(lab, tmp_path):
    write_model(tmp_path / "model", np.eye(4))
    lab.docs(["cat", "dog cat", "fish fish fish cat"])
    assert build(lab, model=f"local/{tmp_path}/model", max_tokens=3).cost == 0
    half = 0.5**0.5
    assert np.allclose(lab.answers("v"), [[0, 1, 0, 0], [0, half, half, 0], [0, 0, 0, 1]])
    (tmp_path / "model/1_Pooling").mkdir()
    (tmp_path / "model/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    build(lab, model=f"local/{tmp_path}/model", max_tokens=3)
    assert lab.answers("v")[1] == [0, 0, 1, 0]


@pytest.mark.parametrize(("pooling", "vector"), [("mean", [3, 2, 2, 2]), ("cls", [1, 0, 0, 0])])
def test_the_whole_of_a_long_text_counts_in_windows_with_special_tokens(lab, tmp_path, pooling, vector):
    write_short_sighted_model(tmp_path / "model")
    lab.docs(["cat cat dog dog fish fish"])
    build(lab, model=f"local/{tmp_path}/model", pooling=pooling)
    assert np.allclose(lab.answers("v"), [vector / np.linalg.norm(vector)])
    assert lab.ledger()["input_tokens"].sum() == 9


@pytest.mark.parametrize(
    ("is_on_hub", "fields", "made_again"),
    [(False, {}, 1), (False, {"max_tokens": 3}, 0), (True, {}, 2), (True, {"pooling": "cls"}, 1)],
)
def test_only_the_right_vectors_of_earlier_releases_are_reused(
    lab, tmp_path, monkeypatch, is_on_hub, fields, made_again
):
    folder = tmp_path / "model"
    write_short_sighted_model(folder)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    monkeypatch.setattr(ModelLocation, "_download", lambda self: (folder, folder / "onnx/model.onnx"))
    fields = fields | {"model": "local/maker/model" if is_on_hub else f"local/{folder}"}
    lab.docs(["cat dog", "cat dog fish"])
    with monkeypatch.context() as patch:
        today = EmbeddingBuilder.fingerprint
        patch.setattr(EmbeddingBuilder, "fingerprint", lambda self: today(self)[:3])
        patch.setattr("tablevault.writes.running.jobs._version", lambda name: (name, "0.1.0"))
        build(lab, **fields)
    assert "pooled wrongly" in lab.tv.status().set_index("table").reason["out"]
    assert build(lab, **fields).computed == made_again
    assert not lab.tv.status().stale.any()
    lab.docs(["cat dog", "cat dog fish", "fish"])
    assert build(lab, **fields).computed == 1


def test_a_folders_weights_count_by_content_and_not_by_place(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model", np.eye(4))
    lab.docs(["cat"])
    build(lab, model="local/model")
    shutil.move(tmp_path / "model", tmp_path / "moved")
    assert build(lab, model="local/./moved").computed == 0
    write_model(tmp_path / "moved", -np.eye(4))
    assert build(lab, model="local/./moved").computed == 1
    assert lab.answers("v") == [[0, -1, 0, 0]]


def test_a_missing_extra_fails_the_run_and_says_how_to_install_it(lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    lab.docs(100)
    with pytest.raises(ExecutionError, match=r'pip install "\.\[local\]".*folder'):
        build(lab, model="local/some/model", on_error="continue")


def test_a_missing_folder_fails_the_run(lab, tmp_path):
    pytest.importorskip("onnxruntime")
    lab.docs(1)
    with pytest.raises(ExecutionError, match="does not exist"):
        build(lab, model=f"local/{tmp_path}/nothing", on_error="continue")


def test_a_failed_download_fails_the_run_and_points_to_folders(lab, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    lab.docs(1)
    with pytest.raises(ExecutionError, match=r"from Hugging Face failed.*path of a folder"):
        build(lab, model="local/some/model", on_error="continue")


def test_a_field_of_the_other_kind_of_model_is_refused(lab):
    lab.docs(1)
    with pytest.raises(BuilderError, match="pooling does not apply"):
        build(lab, pooling="cls")


@pytest.mark.skipif(not os.environ.get("TABLEVAULT_TEST_DOWNLOADS"), reason="it downloads a model")
def test_a_real_models_vector_does_not_depend_on_its_batch(lab):
    model = {"model": "local/Xenova/all-MiniLM-L6-v2", "weights": "onnx/model_quantized.onnx"}
    lab.docs(["A cat sat.", "A kitten rested.", "Interest rates rose again this quarter. " * 200])
    build(lab, **model)
    together = lab.answers("v")
    assert build(lab, **model, batch_size=1, cache="never").computed == 3
    assert lab.answers("v") == together
    assert np.dot(together[0], together[1]) > 0.4 > np.dot(together[0], together[2])


@pytest.mark.parametrize(
    ("config", "vector", "warning"),
    [
        ({"pooling_mode": "cls"}, [0, 0, 1, 0], None),
        ({"pooling_mode": ["lasttoken"]}, [0, 1, 0, 0], None),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False}, [0, 0.7071, 0.7071, 0], None),
        ({"pooling_mode": "max"}, [0, 0.7071, 0.7071, 0], "pools by max, which is not supported"),
        ({}, [0, 0.7071, 0.7071, 0], "does not say how it pools"),
    ],
)
def test_both_forms_of_the_pooling_file_are_read(lab, tmp_path, recwarn, config, vector, warning):
    write_model(tmp_path / "model", np.eye(4))
    (tmp_path / "model/1_Pooling").mkdir()
    (tmp_path / "model/1_Pooling/config.json").write_text(json.dumps(config))
    lab.docs(["dog cat"])
    build(lab, model=f"local/{tmp_path}/model")
    assert np.allclose(lab.answers("v"), [vector], atol=1e-4)
    said = [str(each.message) for each in recwarn if each.category is TableVaultWarning]
    assert [warning in each for each in said] == ([True] if warning else [])
