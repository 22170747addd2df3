"""Answer chat requests in this process with llama.cpp, from a model on disk or on Hugging Face."""

import os
import re
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from tablevault.builders.context import CallError, Halted, current_call, wait
from tablevault.builders.spec import Setup
from tablevault.models.answers import Choice
from tablevault.models.asking import ChatCodec, Question
from tablevault.models.gguf_conversion import EXTRA, Conversion
from tablevault.models.local import ModelLocation, checksum, require
from tablevault.models.prompt_files import TEXT
from tablevault.models.provider import Answer, Json
from tablevault.models.refusals import RowError
from tablevault.models.spec import ModelSpec
from tablevault.values import hashing

LOCAL_CONTEXT = 8192
"""Its memory is taken at once, and a model's own limit can need tens of gigabytes."""
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_EVERY_FEW_SECONDS = {"disable": False, "delay": 1, "mininterval": 3, "ncols": 0, "leave": False}
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_unsharded = partial(_SHARD.sub, ".gguf")


def chat_checksums(location: ModelLocation) -> list[str] | None:
    """The checksums of the files that affect the answers, or None if the model is not on disk."""
    if (path := location.folder) is None or not path.exists():
        return None
    if path.is_file():
        files = [each for each in path.parent.iterdir() if _unsharded(each.name) == _unsharded(path.name)]
    else:
        patterns = ("*.gguf", "*.safetensors", "config.json", *_TOKENIZER)
        files = [each for pattern in patterns for each in path.glob(pattern)]
    return [checksum(each) for each in sorted(files)]


def _weights_among(names: list[str], wanted: str = "") -> list[str]:
    """The files of one GGUF model, or else the safetensors. Raises `ValueError`."""
    models = sorted({_unsharded(name) for name in names if name.endswith(".gguf") and "mmproj" not in name})
    usual = [name for size in ("q4_k_m", "q8_0") for name in models if size in name.lower()]
    if chosen := _unsharded(wanted) or next(iter(models if len(models) == 1 else usual), None):
        found = [name for name in names if _unsharded(name) == chosen]
    else:
        found = [name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)]
    if not found:
        choice = f"add a slash and one of its files to the name: {', '.join(models)}"
        raise ValueError(choice if models else "it has no GGUF file, and no model.safetensors")
    return sorted(found)


def _progress_lines(hub: Any) -> Any:
    """A tqdm class that ends on a pause. It prints whole lines, as a bar would overwrite the run's own."""
    is_halting = current_call("llm").is_halting

    class ProgressLines(hub.utils.tqdm):  # type: ignore[misc]
        def __init__(self, *items: Any, **options: Any) -> None:
            super().__init__(*items, **options | _EVERY_FEW_SECONDS)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if msg is None:
                print(self, file=sys.stderr)

        def update(self, n: float = 1) -> None:
            if is_halting():
                raise Halted
            super().update(n)

    return ProgressLines


def _gguf_file(location: ModelLocation) -> Path:
    """Downloads and converts only the first time, so later runs need no network."""
    folder = location.folder
    if folder and folder.is_file():
        return folder
    hub = require("huggingface_hub", EXTRA)
    identity = hashing.digest([str(folder), chat_checksums(location)] if folder else location.name)
    cache, progress = Path(hub.cached_assets_path("tablevault", identity)), _progress_lines(hub)
    note = cache / "path.txt"  # written last, so that a killed download or conversion is done again
    with FileLock(cache / "lock"):
        if note.is_file() and (ready := Path(note.read_text("utf-8"))).is_file():
            return ready
        name, _, revision = location.name.partition("@")
        repository, wanted = "/".join(name.split("/")[:2]), "/".join(name.split("/")[2:])
        source = {"repo_id": repository, "revision": revision or None}

        def fetch(files: list[str]) -> list[Path]:
            download = partial(hub.hf_hub_download, **source, tqdm_class=progress)
            return [folder / each if folder else Path(download(filename=each)) for each in files]

        names = os.listdir(folder) if folder else hub.list_repo_files(**source)
        weights = _weights_among(names, "" if folder else wanted)
        if weights[0].endswith(".gguf"):
            ready = fetch(weights)[0]
        else:
            settings = fetch(["config.json", *(each for each in _TOKENIZER if each in names)])
            Conversion(settings[0].parent).write(fetch(weights), ready := cache / "model.gguf", progress)
        note.write_text(str(ready), "utf-8")
        return ready


def _load(location: ModelLocation, context: int) -> Any:
    llama = require("xllamacpp", EXTRA)  # before any download
    settings = llama.CommonParams()
    settings.model.path, settings.n_ctx = str(_gguf_file(location)), context
    # With one slot, each row finds the previous row's prompt there, and computes only what differs.
    settings.n_parallel, settings.cache_ram_mib = 1, 0
    settings.n_batch = 128  # a pause is noticed between batches
    settings.verbosity, settings.warmup = 0, False
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        settings.cpuparams.n_threads = settings.cpuparams_batch.n_threads = int(threads)
    # The bindings must listen somewhere. Nothing can connect to a socket file once it is removed.
    with tempfile.TemporaryDirectory() as private:
        settings.hostnames = [os.path.join(private, "s.sock")]
        try:
            return llama.Server(settings)
        except RuntimeError:
            raise ValueError("llama.cpp could not load it as a chat model in GGUF format") from None


class LocalChat:
    """Threads may share it, and take turns. The model is loaded for the first row."""

    def __init__(self, spec: ModelSpec, setup: Setup) -> None:
        self._location = ModelLocation(spec.model_name, None, setup.working_directory)
        self._lock = threading.Lock()
        self._model: Any = None
        setup.cleanup.callback(setattr, self, "_model", None)  # which frees its memory

    def ask(self, codec: ChatCodec, **arguments: Any) -> Any:
        question = codec.question(arguments)
        return codec.cell(self.answer(codec, question)[0], question)

    def answer(self, codec: ChatCodec, question: Question) -> tuple[Answer, Json]:
        if any(file.media_type != TEXT for file in question.files):
            raise RowError("a local model reads no PDF or image; put the file's text in the prompt")
        codec.record_question(question)
        # Sampling would give a small model's second-best label in many rows.
        defaults = {"temperature": 0} if isinstance(codec.form, Choice) else {}
        with self._lock:
            try:
                reply = self._reply(defaults | codec.request(question), codec.spec.timeout)
            except CallError:
                raise
            except Exception as error:  # the hub, the converter and llama.cpp raise many kinds
                cause = str(error).strip().partition("\n")[0]
                raise CallError(f"{codec.spec.model} cannot be run: {cause}", "fail_run") from None
        return codec.record_reply(reply, question), reply

    def _reply(self, request: Json, timeout: float) -> Json:
        """The reply is streamed, because only a stream can be ended by a pause or a time-out."""
        if self._model is None:
            self._model = _load(self._location, request.get("n_ctx", LOCAL_CONTEXT))
        is_halting = current_call("llm").is_halting
        deadline, chunks = time.monotonic() + timeout, list[Json]()

        def should_end(chunk: Json) -> bool:
            chunks.append(chunk)
            return is_halting() or time.monotonic() > deadline

        stream = {"stream": True, "stream_options": {"include_usage": True}, "return_progress": True}
        self._model.handle_chat_completions(request | stream, should_end)
        if error := chunks[-1].get("error"):
            if error["type"] == "exceed_context_size_error":
                given, held = error["n_prompt_tokens"], error["n_ctx"]
                advice = "Shorten it, or raise n_ctx in parameters if the model takes more."
                raise RowError(f"the prompt has {given:,} tokens, and the context holds {held:,}. {advice}")
            raise CallError(error["message"], "fail_run" if error["code"] == 400 else "retry")
        if "usage" not in chunks[-1]:
            wait(0)  # raises if the run is halting
            raise CallError(f"the answer was not finished in {timeout:g} s; raise timeout")
        parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 0]
        fields = ("content", "reasoning_content")
        message: Json = {name: "".join(part["delta"].get(name) or "" for part in parts) for name in fields}
        calls: dict[int, Json] = {}
        for piece in (each for part in parts for each in part["delta"].get("tool_calls") or ()):
            if calls.setdefault(piece["index"], piece) is not piece:
                calls[piece["index"]]["function"]["arguments"] += piece["function"].get("arguments", "")
        message |= {"tool_calls": list(calls.values())} if calls else {}
        choice = {"message": message, "finish_reason": parts[-1]["finish_reason"]}
        return {"model": self._location.name, "choices": [choice], "usage": chunks[-1]["usage"]}
