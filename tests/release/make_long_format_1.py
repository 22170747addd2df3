"""How `format-1-long.tar.gz` was made by the first release. It is never made again.

Its tables are long enough for format 2 to store them differently.
Run as `python make_long_format_1.py FOLDER` with `tests/` on the path.
"""

import os
import sys
import tarfile
from pathlib import Path

import pandas as pd
from make_format_1 import anonymous

from tablevault import TableVault, call

ROWS = 1100
CODE = """
from support import note
from tablevault import current_vault

def shout(text):
    return note(text).upper()

def rank(frame):
    note("rank")
    return frame.iloc[::-1].assign(rank=range(len(frame)))[["id", "rank"]]

def look(name):
    note("look")
    tv = current_vault()
    return [len(tv.get_dataframe("docs", columns="id")), tv.get_artifact_folder("docs").name]
"""


def texts(count=ROWS):
    return pd.DataFrame({"id": range(count), "text": [f"text {number}" for number in range(count)]})


def script(tv):
    """What the user runs, before the upgrade and after it."""
    columns = {
        "loud": call("work.shout", text="<<docs.text[self.key]>>"),
        "rank": call("work.rank", frame="<<docs.{id,text}>>"),
    }
    tv.build("out", rows="docs", columns=columns)
    tv.build("seen", rows="files", columns={"seen": call("work.look", name="<<files.id[self.key]>>")})


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("format-1-long.tar.gz")
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    os.environ["TABLEVAULT_TEST_CALLS"] = os.devnull
    tv = TableVault("vault", "alice")
    tv.create_code_module("work", text=CODE)
    tv.ingest("docs", texts(), primary_key="id")
    tv.ingest("groups", pd.DataFrame({"n": [number // 1000 for number in range(140_000)]}))
    for name in (names := [f"{number}.txt" for number in range(14)]):
        Path(name).write_text(f"file {name}")
    tv.ingest(
        "files",
        pd.DataFrame({"id": range(14), "file": names}),
        primary_key="id",
        dtypes={"file": "artifact_string"},
    )
    script(tv)
    tv.correct("out", 1050, "loud", "by hand")
    with tarfile.open(target, "x:gz") as archive:
        archive.add("vault", filter=anonymous)
