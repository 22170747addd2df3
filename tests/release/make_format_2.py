"""How `format-2.tar.gz` was made. It stands for users' vaults and remotes, so it is never made again.

Run as `python make_format_2.py FOLDER` with `tests/` on the path. FOLDER's path is stored in the vault.
"""

import os
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import pandas as pd
from cascade.labelling import Labelling
from make_format_1 import anonymous
from model_server import ModelServer

from tablevault import BudgetError, TableVault, call, llm

MODULE = """
import json
import os


def note(value):
    with open(os.environ["TABLEVAULT_TEST_CALLS"], "a") as file:
        file.write(json.dumps(value) + "\\n")
    return value


def double(n):
    return 2 * note(n)


def describe(city, names):
    return f"{note(city)}: {' and '.join(names)}"


def dies(name):
    if name == "Cy" and os.environ.get("DIE"):
        os._exit(9)
    return note(name)[::-1]
"""
PEOPLE = {
    "id": [1, 2, 3, 4],
    "name": ["Ada", "Bo", "Cy", "Swordfish"],
    "city": ["Oslo", "Rome", "Oslo", "Rome"],
}


def make(folder, server):
    (folder / "notes").mkdir(parents=True)
    os.chdir(folder)
    os.environ["TABLEVAULT_TEST_CALLS"] = os.devnull
    tv = TableVault("vault", "alice", description="Every stored feature of format 2.", progress=False)
    tv.create_code_module("work", text=MODULE)

    # Parts, a patch, blocks, and rows that arrived apart.
    tv.ingest("numbers", pd.DataFrame({"n": range(70_000), "word": "none"}), primary_key="n")
    tv.ingest("numbers", pd.DataFrame({"n": [70_000], "word": "last"}), mode="append")
    tv.correct("numbers", 7, "word", "seven")
    twice = call("work.double", n="<<self.n[index]>>")
    tv.build("doubled", rows="numbers", where="n < 4200", columns={"twice": twice})

    # Artifacts that instances share, and one that was added.
    for number in range(40):
        (folder / "notes" / f"{number:02}.txt").write_text(f"Note {number}.")
    tv.ingest("notes", "notes")
    (folder / "notes" / "40.txt").write_text("Note 40.")
    tv.refresh("notes")

    # A traced query, versions with a current one, a confirmation, and a forgotten row.
    tv.ingest("people", pd.DataFrame(PEOPLE), primary_key="id")
    about = call("work.describe", city="<<self.city[index]>>", names="<<self.names[index]>>")
    tv.build(
        "cities", rows="select city, list(name) as names from people group by city", columns={"about": about}
    )
    for version in ("short", "long"):
        kind = llm(
            f"A {version} look at <<people.name[self.key]>>",
            model="openai/gpt-4o-mini",
            choices=["yes", "no"],
            base_url=server.url,
        )
        tv.build("kinds", rows="people", version=version, columns={"kind": kind})
    tv.promote("kinds", "short")
    tv.confirm("kinds", [1], "kind")
    tv.forget("people", [4], reason="a request")
    tv.refresh()

    # A finished cascade, with a corrected prediction.
    job = Labelling(tv, server)
    job.ingest(range(400))
    job.build()
    tv.correct("out", min(job.marked()), "colour", "blue")

    # A remote, with a cell that two vaults corrected.
    tv.push("remote")
    other = TableVault("other", "bob", progress=False)
    other.pull("remote")
    other.correct("cities", "Oslo", "about", "by bob")
    other.push()
    tv.correct("cities", "Oslo", "about", "by alice")
    tv.pull()
    tv.push()

    # A cascade that was stopped among its audits.
    with suppress(BudgetError):
        job.build(0.95, nthreads=1, options={"version": "strict", "max_cost": 0.05, "process_id": "stopped"})
    tv.stop_process("stopped")
    job.build(0.95, options={"version": "strict", "execute": False})

    # Nothing opens the vault after this, so the archive holds the journal as the crash left it.
    tv.build(
        "reversed",
        rows="people",
        columns={"name": call("work.dies", name="<<people.name[self.key]>>")},
        execute=False,
    )
    crash = "import tablevault; tablevault.TableVault('vault', 'alice').execute_instance('reversed')"
    assert subprocess.run([sys.executable, "-c", crash], env={**os.environ, "DIE": "1"}).returncode == 9


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("format-2.tar.gz")
    with ModelServer() as server:
        make(Path(sys.argv[1]).resolve(), server)
    with tarfile.open(target, "x:gz") as archive:
        for name in ("vault", "remote"):
            archive.add(name, filter=anonymous)
