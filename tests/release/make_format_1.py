"""How `format-1.tar.gz` was made. The archive stands for users' vaults, so it is never made again.

Run as `python make_format_1.py FOLDER` with `tests/` on the path. FOLDER's path is stored in the vault.
"""

import datetime as dt
import os
import subprocess
import sys
import tarfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
from model_server import ModelServer

from tablevault import TableVault, call, embed, llm

MODULE = """
import os
import pathlib

from support import note

from tablevault import current_vault

MARK = "!"


def shout(text, folder):
    pathlib.Path(folder, "loud.txt").write_text(note(text).upper() + MARK)
    return {"loud": "loud.txt", "length": len(text)}


def running(before, length):
    return sum(before) + note(length)


def ranks(lengths):
    note("ranks")
    return lengths.rank().astype(int)


def scaled(length):
    return note(length) * int(current_vault().get_dataframe("settings")["factor"][0])


def picky(text):
    if "fox" in note(text):
        raise ValueError("no foxes")
    return text[:5]


def dies(text):
    if "fox" in text and os.environ.get("DIE"):
        os._exit(9)
    return note(text)[::-1]
"""
TEXT = "<<docs.text[self.key]>>"
STORIES = {"a.txt": "A wolf waits.", "b.txt": "The liner sank.", "c.txt": "A fox sells the moon."}
VALUES = {
    "id": [1, 2],
    "big": pd.array([2**53 + 1, None], "Int64"),
    "mixed": [{"a": 2**64}, [Decimal("1.10"), b"\xff", dt.date(2026, 1, 2)]],
    "vector": [np.ones(3, "float32"), None],
    "kind": pd.Categorical(["x", "y"]),
}


def make(folder, server):
    (folder / "stories").mkdir(parents=True)
    for name, text in STORIES.items():
        (folder / "stories" / name).write_text(text)
    os.chdir(folder)
    os.environ["TABLEVAULT_TEST_CALLS"] = os.devnull
    tv = TableVault("vault", "alice", description="Every stored feature of format 1.")
    tv.ingest("docs", "stories")
    tv.ingest("values", pd.DataFrame(VALUES), primary_key="id")
    tv.create_table("settings", single_active=True)
    for factor in (2, 3):
        tv.ingest("settings", pd.DataFrame({"factor": [factor]}))
    tv.create_code_module("work", text=MODULE)

    length = "<<self.length[index]>>"
    columns = {
        ("loud", "length"): call("work.shout", text=TEXT, folder="~artifact_folder~").options(
            dtypes={"loud": "artifact"}
        ),
        "total": call("work.running", before="<<self.total[index::self.index-1:self.index]>>", length=length),
        "rank": call("work.ranks", lengths="<<self.length>>"),
        "scaled": call("work.scaled", length=length).options(cache="shared"),
    }
    tv.build("made", rows="docs", columns=columns)
    tv.rename_table("made", "features")

    hosted = {"base_url": server.url}
    for version, question in [("first", "Fiction?"), ("short", "Is it?"), ("base", "Fiction or not?")]:
        genre = llm(
            f"{question} {TEXT}", model="openai/gpt-4o-mini", choices=["fiction", "nonfiction"], **hosted
        )
        vector = embed(TEXT, model="openai/text-embedding-3-small", **hosted)
        tv.build("labels", rows="docs", version=version, columns={"genre": genre, "vector": vector})
    tv.delete_instance("labels", tv.get_table_instances("labels", "first")[0])
    tv.correct("labels", "a.txt", "genre", "nonfiction", reason="a mistake")
    tv.withdraw_correction("labels", "a.txt", "genre")
    TableVault("vault", "bob").correct("labels", "b.txt", "genre", "nonfiction", reason="it happened")
    tv.create_instance("labels", "next", copy=True)

    tv.build("failing", rows="docs", columns={"start": call("work.picky", text=TEXT)}, on_error="continue")
    tv.ingest("gone", pd.DataFrame({"n": [1]}))
    tv.delete_table("gone")

    # Nothing opens the vault after this, so the archive holds the journal as the crash left it.
    tv.build("reversed", rows="docs", columns={"text": call("work.dies", text=TEXT)}, execute=False)
    crash = "import tablevault; tablevault.TableVault('vault', 'alice').execute_instance('reversed')"
    assert subprocess.run([sys.executable, "-c", crash], env={**os.environ, "DIE": "1"}).returncode == 9


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("format-1.tar.gz")
    with ModelServer() as server:
        make(Path(sys.argv[1]).resolve(), server)
    with tarfile.open(target, "x:gz") as archive:
        archive.add("vault", filter=anonymous)
