"""Sort documents into fiction and non-fiction, and show what the vault does on the way."""

import itertools
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from tablevault.errors import ArgumentError, ExecutionError, TableVaultError
from tablevault.models.local import SMALL_MODEL, SMALL_WEIGHTS
from tablevault.store import disk
from tablevault.vault import TableVault
from tablevault.writes.build.model_recipes import embed, llm
from tablevault.writes.build.recipes import call
from tablevault.writes.protocol import AnyPath

SAMPLES = Path(__file__).parent / "samples"
GENRES = {
    "fiction": "A made-up story or fairy tale, with characters such as kings, witches and talking animals.",
    "nonfiction": "A factual report or speech about real events, government, the nation and public affairs.",
}

_OPENING_LENGTH = 600
_ROWS_SHOWN = 12
_LINES_SHOWN = 17
_TRICKY_SAMPLE = "the-mayors-address.txt"


def run_demo(
    folder: AnyPath | None = None,
    *,
    vault: AnyPath | None = None,
    model: str | None = None,
    base_url: str | None = None,
    embedding_model: str | None = None,
    say: Callable[[str], None] = print,
) -> Path:
    """Run the demo in a new vault, and give its folder. With `model`, a chat model does the sorting."""
    if folder is not None and not Path(folder).is_dir():
        raise ArgumentError(f"there is no folder {folder}; leave it out to use the sample texts")
    if base_url and not model:
        raise ArgumentError("--base-url needs --model, such as openai/NAME for a compatible server")
    with _new_vault(vault, may_cost_money=bool(model)) as tv:
        started = time.monotonic()

        say(f"1. Importing {folder or 'twelve model-written sample texts'} into {tv.path.name}/")
        tv.ingest("documents", folder or SAMPLES)
        say(f"   {len(tv.get_dataframe('documents', columns=['file_name']))} documents")

        say(f"2. Sorting them with {model or embedding_model or f'{SMALL_MODEL}, on this machine'}")
        builds = _with_chat_model(tv, model, base_url) if model else _with_embeddings(tv, embedding_model)
        say(f"   {_build(tv, builds, is_local=not model)}")

        say("3. Doing it all again")
        tv.ingest("documents", folder or SAMPLES)
        say(f"   {_build(tv, builds, is_local=not model)}")

        key = _override(tv, say, _TRICKY_SAMPLE if folder is None else None)
        _show_result(tv, key, time.monotonic() - started, say)
    return tv.path


@contextmanager
def _new_vault(folder: AnyPath | None, *, may_cost_money: bool) -> Iterator[TableVault]:
    """A new vault, which an error removes again, unless it may hold answers that were paid for."""
    if folder is not None and Path(folder).exists() and any(Path(folder).iterdir()):
        raise ArgumentError(f"the demo makes a new vault, but {folder} is not empty")
    numbered = (f"tablevault-demo-{number}" for number in itertools.count(2))
    free = (name for name in itertools.chain(["tablevault-demo"], numbered) if not os.path.lexists(name))
    path = Path(folder or next(free))
    is_new = not path.exists()
    tv = TableVault(path, description="Fiction or non-fiction?", progress=False)
    try:
        yield tv
    except TableVaultError:
        if is_new and not may_cost_money:
            tv._actor.store.catalog.close()  # Windows removes no open file
            disk.remove(tv.path)
        raise


def _show_result(tv: TableVault, key: str, seconds: float, say: Callable[[str], None]) -> None:
    labels = tv.get_dataframe("labels", columns=["file_name", "genre"])
    counts = ", ".join(f"{count} {genre}" for genre, count in labels["genre"].value_counts().items())
    say(f"\nThe result, after {seconds:.1f} s: {counts}\n")
    for name, genre in labels.head(_ROWS_SHOWN).itertuples(index=False):
        say(f"  {genre if isinstance(genre, str) else 'failed':<11} {name}")
    if len(labels) > _ROWS_SHOWN:
        say(f"  ... and {len(labels) - _ROWS_SHOWN} more")

    say("\nEvery cell explains itself:\n")
    lines = str(tv.explain("labels", key, "genre")).splitlines()
    for line in lines[:_LINES_SHOWN]:
        say(line if len(line) <= 100 else f"{line[:97]}...")
    if len(lines) > _LINES_SHOWN:
        say(f"... and {len(lines) - _LINES_SHOWN} more lines")
    folder = Path(os.path.relpath(tv.path))
    command = f"tablevault --vault {shlex.quote(str(folder))}"
    say("\nWhere to look:")
    say(f"  {folder / 'tables' / 'labels'}/   each instance: its data, builders and lineage")
    say(f"  {command} show labels")
    say(f"  {command} explain labels {shlex.quote(key)} genre")
    say(f"  {command} log")


Builds = list[tuple[str, str, dict[str, Any]]]
"""For each table: its name, the table whose rows it takes, and its columns."""


def _with_embeddings(tv: TableVault, name: str | None) -> Builds:
    """A document gets the genre whose description lies nearer to it."""
    fields: dict[str, Any] = {"model": f"local/{(name or SMALL_MODEL).removeprefix('local/')}"}
    if name is None or (Path(name) / SMALL_WEIGHTS).is_file():
        fields |= {"weights": SMALL_WEIGHTS, "max_tokens": 512}  # the opening tells the genre, and is quick
    genres = pd.DataFrame({"genre": list(GENRES), "text": list(GENRES.values())})
    tv.ingest("genres", genres, primary_key="genre")
    anchors = {"vector": embed("<<genres.text[self.key]>>", **fields)}
    among = {"vectors": "<<anchors.vector>>", "values": "<<anchors.genre>>"}
    genre = call("vectors.nearest", query="<<self.vector[index]>>", **among)
    labels = {"vector": embed("{text}", **fields), "genre": genre}
    return [("anchors", "genres", anchors), ("labels", "documents", labels)]


def _with_chat_model(tv: TableVault, model: str, base_url: str | None) -> Builds:
    """The model sees only the start of each document, which fits the context of a small one."""
    tv.create_code_module("excerpts", text='def opening(text, length):\n    return (text or "")[:length]\n')
    prompt = "Is this text fiction or nonfiction?\n\n{opening}"
    opening = call("excerpts.opening", length=_OPENING_LENGTH)
    genre = llm(prompt, model=model, choices=list(GENRES), base_url=base_url)
    return [("labels", "documents", {"opening": opening, "genre": genre})]


def _build(tv: TableVault, builds: Builds, *, is_local: bool) -> str:
    try:
        for name, rows, columns in builds:
            process_id = tv.build(name, rows=rows, columns=columns, on_error="continue")
    except ExecutionError as error:
        if not is_local:
            error.advising("model", "base_url")
            raise
        raise ExecutionError(
            f"{error}\nTo use a model that is on disk: tablevault demo --embedding-model FOLDER, where "
            "FOLDER holds tokenizer.json and onnx/model.onnx."
        ) from error
    return tv.get_process(process_id).summary()


def _override(tv: TableVault, say: Callable[[str], None], wanted: str | None) -> str:
    """Change one label in pandas, write it back, and execute again. Gives that row's key."""
    labels = tv.get_dataframe("labels")
    made = labels.dropna(subset=["genre"])
    if made.empty:
        raise ExecutionError(f"no document could be sorted; `tablevault --vault {tv.path} status` says more")
    row = next(iter(made.index[made["file_name"] == wanted]), made.index[0])
    key, old = labels.loc[row, "file_name"], labels.loc[row, "genre"]
    new = next(genre for genre in GENRES if genre != old)
    is_right = key == _TRICKY_SAMPLE and new == "fiction"
    reason = "badgers hold no office" if is_right else "changed only to show how a correction works"
    say(f"4. Overriding {key} in pandas, from {old} to {new} ({reason})")
    labels.loc[row, "genre"] = new
    tv.create_instance("labels", external=True)
    tv.write_instance(labels, "labels", description=reason)

    say("5. Executing the table once more")
    say(f"   {tv.get_process(tv.execute_instance('labels', on_error='continue')).summary()}")
    say(f"   {key} is still {tv.get_dataframe('labels').loc[row, 'genre']}")
    return str(key)
