"""How `format-3.tar.gz` was made. It stands for users' vaults and remotes, so it is never made again.

It has what is new in format 3; `format-2.tar.gz` has the rest.
Run as `python make_format_3.py FOLDER` with `tests/` on the path. FOLDER's path is stored in the vault.
"""

import os
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing, suppress
from pathlib import Path

import pandas as pd
from make_format_1 import anonymous
from make_format_2 import PEOPLE
from model_server import ModelServer, calling

from tablevault import CheckError, TableVault, call, llm, summarise

MODULE = '''
import json
import os

from tablevault import ask, step


def note(value):
    with open(os.environ["TABLEVAULT_TEST_CALLS"], "a") as file:
        file.write(json.dumps(value) + "\\n")
    return value


def look_up(who: str):
    """Find a person."""
    return note(who).upper()


def agent(name, url):
    return ask(name, model="openai/gpt-4o-mini", base_url=url, tools=[look_up])


def greet(name):
    return f"{os.environ.get('GREETING', 'Hello')}, {note(name)}"


def dies(name):
    first = step(look_up, name)
    if name == "Cy" and os.environ.get("DIE"):
        os._exit(9)
    return first[::-1]
'''


def answer(request):
    if "tools" not in request.body:
        return f"by {request.body['model']}"
    return request.results[0] if request.results else calling("look_up", who=request.question)


def make(folder, server):
    (folder / "notes").mkdir(parents=True)
    os.chdir(folder)
    os.environ["TABLEVAULT_TEST_CALLS"] = os.devnull
    tv = TableVault("vault", "alice", description="What is new in format 3.", progress=False)
    tv.create_code_module("work", text=MODULE)

    # A database, checks, a rejected write, and an artifact whose name Windows cannot hold.
    with closing(sqlite3.connect("towns.db")) as database:
        pd.DataFrame({"city": ["Oslo", "Rome"]}).to_sql("towns", database, index=False)
    tv.ingest("towns", "sqlite:///towns.db", query="select * from towns", primary_key="city")
    tv.ingest("people", pd.DataFrame(PEOPLE), primary_key="id", checks=["length(name) > 1"])
    (folder / "notes" / "what?.txt").write_text("A note.")
    tv.ingest("notes", "notes")

    # Steps, a variable that a function read, a recipe, kept answers, and a forgotten row.
    columns = {
        "found": call("work.agent", url=server.url),
        "greeting": call("work.greet"),
        "summary": summarise("{name}", prompt="Sum it up.", model="openai/gpt-4o-mini", base_url=server.url),
    }
    tv.build("agents", rows="people", columns=columns)
    for model in ("old", "new"):
        kind = llm("{name}", model=f"openai/{model}", base_url=server.url).options(keep_answers=True)
        tv.build("kinds", rows="people", columns={"kind": kind})
    tv.forget("people", [4], reason="a request")
    tv.refresh()

    # A remote, with a row that two vaults wrote.
    tv.ingest("prices", [{"item": "tea", "price": 1}], primary_key="item")
    tv.push("remote")
    other = TableVault("other", "bob", progress=False)
    other.pull("remote")
    for vault, price in ((other, 2), (tv, 3)):
        vault.ingest("prices", [{"item": "tea", "price": price}], mode="upsert")
        vault.push()
    with suppress(CheckError):
        tv.ingest("people", [{"id": 5, "name": "X", "city": "Rome"}], mode="append")
    tv.push()

    # Nothing opens the vault after this, so the archive holds the journal of steps as the crash left it.
    tv.build("reversed", rows="people", columns={"back": call("work.dies")}, execute=False)
    crash = "import tablevault; tablevault.TableVault('vault', 'alice').execute_instance('reversed')"
    assert subprocess.run([sys.executable, "-c", crash], env={**os.environ, "DIE": "1"}).returncode == 9


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("format-3.tar.gz")
    with ModelServer(answer) as server:
        make(Path(sys.argv[1]).resolve(), server)
    with tarfile.open(target, "x:gz") as archive:
        for name in ("vault", "remote"):
            archive.add(name, filter=anonymous)
