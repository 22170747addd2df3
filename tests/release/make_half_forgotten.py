"""How `half-forgotten.tar.gz` was made, by release 0.2.0: vaults and remotes in which `forget` missed Zelda.

Run as `python make_half_forgotten.py FOLDER` with `tests/` on the path. The vaults store FOLDER's path.
"""

import os
import sys
import tarfile
from pathlib import Path

import pandas as pd
from model_server import ModelServer

from tablevault import TableVault, call, llm

PEOPLE = pd.DataFrame(
    {
        "email": ["zelda@example.org", "bob@example.org", "cy@example.org"],
        "name": ["Zelda Quux", "Bob Brown", "Cy Clark"],
        "city": ["Oslo", "Oslo", "Rome"],
        "age": [77, 30, 40],
    }
)
OLDEST = (
    "select oldest, count(*) n from (select arg_max(name, age) oldest from people group by city) group by 1"
)


def shout(text):
    return text.upper()


def loud(tv):
    tv.build("loud", rows="people", columns={"u": call(shout, text="<<people.name[self.key]>>")})


def pushed_work(tv):
    tv.push("remote")
    (bob := TableVault("colleague", "bob")).pull("remote")
    loud(bob)
    bob.build("ages", rows="select age, upper(name) n from people", primary_key="age")
    bob.push()


def earlier_key(tv):
    loud(tv)
    tv.ingest("people", PEOPLE.assign(id=[1, 2, 3]), primary_key="id")


def ingested_again(tv):
    loud(tv)
    tv.delete_table("people")
    tv.ingest("people", PEOPLE, primary_key="email")


def inner_group(tv):
    tv.build("oldest", rows=OLDEST, columns={"u": call(shout, text="<<self.oldest[index]>>")})


def examples(tv):
    tv.build("shots", rows="select email, name as input, 'a' as output from people")
    with ModelServer() as server:
        fields = {"model": "openai/gpt-4o-mini", "base_url": server.url, "choices": ["a", "b"]}
        column = llm("<<people.city[self.key]>>", examples="<<shots>>", **fields)
        tv.build("asked", rows="people", columns={"u": column})


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name("half-forgotten.tar.gz")
    os.chdir(sys.argv[1])
    for make in (pushed_work, earlier_key, ingested_again, inner_group, examples):
        (tv := TableVault(make.__name__, "alice")).ingest("people", PEOPLE, primary_key="email")
        make(tv)
        tv.forget("people", [1 if make is earlier_key else "zelda@example.org"])
        if make is pushed_work:
            tv.push()
    with tarfile.open(target, "w:gz") as archive:
        for name in sorted(os.listdir()):
            archive.add(name)
