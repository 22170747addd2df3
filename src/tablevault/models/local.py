"""Embed text on this machine, with ONNX weights from a folder or from Hugging Face."""

import functools
import importlib
import json
import math
import os
import threading
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.context import CallError
from tablevault.errors import warn
from tablevault.store import disk, system
from tablevault.values.records import Record

Pooling = Literal["mean", "cls", "last"]

SMALL_MODEL, SMALL_WEIGHTS = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
"""What is used where no model is named. It is a download of 23 MB."""

_WEIGHTS = ("onnx/model.onnx", "model.onnx", "onnx/model_quantized.onnx", "model_quantized.onnx")
_TOKENIZER = "tokenizer.json"
_SETTINGS = ("1_Pooling/config.json", "sentence_bert_config.json", "tokenizer_config.json")
_DEFAULT_MAX_TOKENS = 512
_POOLINGS: dict[str, Pooling] = {
    **dict.fromkeys(("cls", "cls_token"), "cls"),
    "lasttoken": "last",
    # mean_sqrt_len_tokens gives the same vector as the mean, once it has unit length.
    **dict.fromkeys(("mean", "mean_tokens", "mean_sqrt_len_tokens"), "mean"),
}
_KNOWN_TO_USE_MEAN = ("Xenova/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L12-v2")
"""Conversions that leave out their original's pooling file."""
_FOLDER_HINT = (
    f"To use a model that is on disk, set model to local/ and the path of a folder with {_TOKENIZER} "
    f"and {_WEIGHTS[0]}, such as local/./models/minilm."
)


class ModelLocation(Record, frozen=True):
    """Where a model's files are."""

    name: str
    weights: str | None
    start: str
    """The folder that a relative path starts from."""

    @property
    def folder(self) -> Path | None:
        """The folder, or a chat model's file. None for a name on Hugging Face."""
        path = Path(self.start, os.path.expanduser(self.name))
        is_path = self.name.startswith((".", "~")) or os.path.isabs(self.name)
        return path if is_path or path.exists() else None

    def checksums(self) -> list[str | None] | None:
        """The checksums of the files that affect the vectors, or None if the model is not a local folder."""
        folder = self.folder
        if folder is None or (weights := self._weights_in(folder)) is None:
            return None
        # Large models keep their tensors in files beside the graph.
        tensors = sorted(each for each in weights.parent.iterdir() if each.name.startswith(weights.name))
        paths = (folder / _TOKENIZER, *map(folder.joinpath, _SETTINGS), *tensors)
        return [checksum(path) if path.is_file() else None for path in paths]

    def named_pooling(self) -> Pooling | None:
        """A pooling other than the mean, if the model is a local folder that gives it as `pooling_mode`."""
        try:
            return _named_pooling(read_json(self.folder / _SETTINGS[0])) if self.folder else None
        except (TypeError, ValueError):  # loading the model reports it
            return None

    def fetch(self) -> tuple[Path, Path]:
        """The model's folder and its weights, downloaded if need be."""
        if (folder := self.folder) is None:
            return self._download()
        weights = self._weights_in(folder)
        if weights is None or not (folder / _TOKENIZER).is_file():
            lack = f"has no {_TOKENIZER if weights else self.weights or 'ONNX weights'}"
            problem = lack if folder.is_dir() else "does not exist"
            raise CallError(f'the model folder "{self.name}" {problem}. {_FOLDER_HINT}', "fail_run")
        return folder, weights

    def _weights_in(self, folder: Path) -> Path | None:
        paths = map(folder.joinpath, [self.weights] if self.weights else _WEIGHTS)
        return next((path for path in paths if path.is_file()), None)

    def _download(self) -> tuple[Path, Path]:
        hub = require("huggingface_hub")
        repository, _, revision = self.name.partition("@")
        weights = self.weights or _WEIGHTS[0]
        options = {"repo_id": repository, "revision": revision or None}
        needed = file = _TOKENIZER
        try:
            paths = [hub.try_to_load_from_cache(filename=name, **options) for name in (needed, weights)]
            if not all(isinstance(path, str) for path in paths):
                # The weights come last, so that having them means having the rest.
                for file in (needed, *_SETTINGS, f"{weights}_data", weights):
                    try:
                        paths.append(hub.hf_hub_download(filename=file, **options))
                    except Exception as error:
                        if file in (needed, weights) or not _is_absent(error):
                            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            why = f'the download of {file} of "{self.name}" from Hugging Face failed: {cause}'
            raise CallError(f"{why} {_FOLDER_HINT}", "fail_run") from None
        path = Path(paths[-1])
        return path.parents[weights.count("/")], path


def checksum(path: Path) -> str:
    """Weights are large, and each plan asks several times, so a file is read once for each change."""
    status = path.stat()
    return _checksum_at(
        path, status.st_ino, status.st_size, system.changed_ns(path, status), status.st_mtime_ns
    )


@functools.cache
def _checksum_at(path: Path, *state: int) -> str:
    return disk.checksum(path)


def _is_absent(error: BaseException | None) -> bool:
    """Whether the hub said that there is no such file. Mirrors say so with 403."""
    while error is not None:
        if getattr(getattr(error, "response", None), "status_code", None) in (403, 404):
            return True
        error = error.__cause__
    return False


def require(package: str, extra: str = "local") -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(package)
    except ImportError:
        hint = _FOLDER_HINT if extra == "local" else ""
        why = f'local models need the "{extra}" extra, and {package} is not installed.'
        advice = f'In a clone of TableVault, run: pip install ".[{extra}]". {hint}'.strip()
        raise CallError(f"{why} {advice}", "fail_run") from None


class Encoder:
    """Threads may share it. The model is loaded for the first text."""

    def __init__(self, location: ModelLocation, pooling: Pooling | None, max_tokens: int | None) -> None:
        self._location, self._pooling, self._max_tokens = location, pooling, max_tokens
        self._lock = threading.Lock()
        self._session: Any = None
        self._failure: str | None = None
        self._was_mispooled = False

    def load(self) -> None:
        with self._lock:
            if self._session is None and self._failure is None:
                try:
                    self._load()
                except CallError as error:
                    self._failure = str(error)
                except Exception as error:
                    self._failure = f'the model "{self._location.name}" cannot be loaded: {error}'
        if self._failure is not None:
            raise CallError(self._failure, "fail_run")

    def _load(self) -> None:
        runtime, tokenizers = require("onnxruntime"), require("tokenizers")
        runtime.disable_telemetry_events()
        folder, weights = self._location.fetch()
        pooling, sentence, words = (read_json(folder / name) for name in _SETTINGS)
        limits = (self._max_tokens, sentence.get("max_seq_length"), words.get("model_max_length"))
        # A tokenizer with no limit of its own gives a huge number.
        limit = self._limit = next((each for each in limits if each and each < 2**20), _DEFAULT_MAX_TOKENS)
        truncation = {"direction": "Right", "max_length": limit, "strategy": "LongestFirst", "stride": 0}
        definition = {**read_json(folder / _TOKENIZER), "padding": None}
        definition["truncation"] = truncation if self._max_tokens else None
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        # Spinning threads starve each other on a machine that is shared.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = runtime.InferenceSession(str(weights), options, providers=["CPUExecutionProvider"])
        outputs = [each.name for each in session.get_outputs()]
        self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]
        self._inputs = [each.name for each in session.get_inputs()]
        if self._pooling is None and self._output != "sentence_embedding":
            self._pooling = self._pooling_from(pooling)
            self._was_mispooled = self._location.folder is None and bool(_named_pooling(pooling))
        self._session = session

    def _pooling_from(self, config: dict[str, Any]) -> Pooling:
        name, modes = self._location.name, _modes(config)
        chosen, warning = _chosen(modes), None
        if len(modes) > 1 or not _POOLINGS.keys() >= set(modes):
            warning = f"pools by {' and '.join(modes)}, which is not supported; {chosen} is used in its place"
        elif not modes and name.partition("@")[0] not in _KNOWN_TO_USE_MEAN:
            warning = "does not say how it pools, so the mean is used, and may give the wrong vectors"
        if warning:
            warn(f'the model "{name}" {warning}. Set pooling to mean, cls or last, as its card says.')
        return chosen

    def encode(self, text: str) -> tuple[NDArray[np.float32], int]:
        """A unit vector, and the tokens read. A long text gets the mean of its windows' vectors."""
        windows = self._windows(text)
        states = [self._pooled(np.array([window], np.int64)) for window in windows]
        mean = np.mean(states, axis=0)
        return (mean / (np.linalg.norm(mean) or 1)).astype(np.float32), sum(map(len, windows))

    def agrees_with_earlier_releases(self, text: str) -> bool:
        """0.1 and 0.2.0 cut a long text, and 0.1 took the mean where a hub model names another pooling."""
        try:
            self.load()
        except CallError:  # the new call reports it
            return False
        return not self._was_mispooled and len(self._windows(text)) == 1

    def _windows(self, text: str) -> list[list[int]]:
        """The text's tokens in equal parts that fit the model, each between the model's special tokens."""
        ids = list(self._tokenizer.encode(text).ids)
        if len(ids) <= self._limit:
            return [ids]
        words = list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        start = next(at for at in range(len(ids)) if ids[at : at + len(words)] == words)
        before, after = ids[:start], ids[start + len(words) :]
        count = math.ceil(len(words) / (self._limit - len(before) - len(after)))
        return [[*before, *part, *after] for part in np.array_split(words, count)]

    def _pooled(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """Each window runs alone: padding, and the scales of quantized weights, would make a vector depend
        on the other texts of its batch.
        """
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        known["position_ids"] = np.arange(ids.size, dtype=np.int64)[None]
        try:
            output = self._session.run([self._output], {name: known[name] for name in self._inputs})[0][0]
        except Exception as error:
            raise CallError(f'the model "{self._location.name}" failed: {error!r}', "fail_run") from None
        states = np.asarray(output, np.float32)
        if states.ndim == 2:
            token = -1 if self._pooling == "last" else 0
            states = states[token] if self._pooling in ("cls", "last") else states.mean(axis=0)
        return states


def _modes(config: dict[str, Any]) -> list[str]:
    """sentence-transformers saves `pooling_mode`, and used to save a flag for each mode."""
    if named := config.get("pooling_mode"):
        return [str(each) for each in named] if isinstance(named, list) else [str(named)]
    prefix = "pooling_mode_"
    return [name.removeprefix(prefix) for name, is_on in config.items() if name.startswith(prefix) and is_on]


def _chosen(modes: list[str]) -> Pooling:
    known = {_POOLINGS.get(mode) for mode in modes}
    return "cls" if "cls" in known else "last" if "last" in known else "mean"


def _named_pooling(config: dict[str, Any]) -> Pooling | None:
    chosen = _chosen(_modes(config))
    return chosen if config.get("pooling_mode") and chosen != "mean" else None


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
