"""Forget one person in a vault that uses every feature. The people and their texts are model-written."""

from contextlib import suppress

import pandas as pd
import pytest
from guarantees.bytes_held import contents, traces
from model_server import ModelServer
from support import cells, module, write

from tablevault import ExecutionError, TableVault, call, llm

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore::tablevault.TableVaultWarning"),
]

KEY = "zelda@x.org"
SECRETS = ["zelda", "quokka", "akkouq", "xanadu", "wombat"]
PEOPLE = {
    "id": ["ann@x.org", "bob@x.org", KEY, "cy@x.org", "di@x.org", "ed@x.org"],
    "text": ["apples grow", "boats float", "quokka smiles", "cats nap", "dogs dig", "eels swim"],
    "party": ["red", "blue", "red", "red", "blue", "green"],
    "town": ["Avon", "Bath", "Xanadu", "Avon", "Bath", "Ely"],
}
CODE = """
import pathlib

import numpy as np
import pandas as pd

from tablevault import current_vault, report_usage

def flip(text):
    report_usage(cost=0.01)
    return note(["flip", text])[1][::-1]

def raw(text):
    return note(["raw", text])[1].encode()

def words(text):
    return note(["words", text])[1].split()

def page(key, text, folder):
    pathlib.Path(folder, f"{key}.txt").write_text(note(["page", text])[1].upper())
    return f"{key}.txt"

def joined(texts, label):
    report_usage(cost=0.5)
    return "+".join(note([label, list(texts)])[1])

def running(before, text):
    return "".join(before) + note(["running", text])[1]

def everyone(texts):
    note(["everyone", len(texts)])
    return ["|".join(texts)] * len(texts)

def pieces(df):
    note(["pieces", len(df)])
    for key, text in zip(df["id"], df["text"]):
        yield key, 0, text[:6]

def vocabulary(texts):
    note(["vocabulary", len(texts)])
    return pd.DataFrame({"word": sorted({word for text in texts for word in text.split()})})

def vector(text):
    return np.array([len(text), ord(text[0])], "float32")

def picky(text):
    if text[0] in "qd":
        raise ValueError(f"cannot take {note(['picky', text])[1]}")
    return text

def batch(texts):
    return [text.title() for text in note(["batch", list(texts)])[1]]

def peek(number):
    note(["peek", number])
    return " ".join(current_vault().get_dataframe("people")["text"])

def spawn(key, text):
    frame = pd.DataFrame({"said": [note(["spawn", text])[1][::-1]]})
    current_vault().ingest("spawned", frame, description=f"for {text[::-1]}")
    return 1
"""
TEXT, ID = "<<people.text[self.key]>>", "<<self.id[index]>>"


def people(**changes):
    return pd.DataFrame(PEOPLE | changes).astype({"town": "category"})


def fill(tv, server):
    module(tv, CODE)
    tv.ingest(
        "people", people(text=[*PEOPLE["text"][:2], "wombat digs", *PEOPLE["text"][3:]]), primary_key="id"
    )
    flipped = {"flip": call("work.flip", text=TEXT)}
    tv.build("orphan", rows="people", columns=flipped)
    tv.build("plain", rows="people", columns=flipped)
    first = tv.get_table_instances("people")[0]
    tv.ingest("people", people())
    tv.delete_instance("people", first)
    tv.ingest("people", people()[::-1], version="backwards", description=f"{KEY} wrote again")
    tv.promote("people", "base")
    tv.correct("people", KEY, "text", "quokka grins", reason="as told to the wombat")
    tv.correct("people", KEY, "text", "quokka smiles")
    tv.correct("people", "bob@x.org", "party", "blue!", reason=f"unlike {KEY}")
    tv.withdraw_correction("people", "bob@x.org", "party")

    hosted = {"model": "openai/gpt-4o-mini", "base_url": server.url}
    columns = flipped | {
        "raw": call("work.raw", text=TEXT).options(cache="shared"),
        "words": call("work.words", text=TEXT),
        "page": call("work.page", key=ID, text=TEXT, folder="~artifact_folder~").options(
            dtypes={"page": "artifact"}
        ),
        "vector": call("work.vector", text=TEXT),
        "copied": TEXT,
        "said": llm(f"Repeat: {TEXT}", **hosted),
        "titled": call("work.batch", texts=TEXT).options(return_type="batch", batch_size=4),
    }
    tv.build("plain", rows="people", columns=columns)
    tv.delete_instance("plain", tv.get_table_instances("plain")[0])
    tv.correct("plain", KEY, "flip", "wombat", reason="Xanadu says so")
    tv.correct("plain", "ann@x.org", "flip", "by hand", reason="a slip")
    tv.confirm("plain", [KEY, "bob@x.org"], "said", reason="checked")
    tv.refresh("plain")
    tv.build(
        "plain", rows="people", version="next", columns={"x": llm(f"Again: {TEXT}", **hosted)}, execute=False
    )
    tv.preview("plain", "next", rows=4)
    tv.build("drafted", rows="people", columns=flipped, execute=False)
    tv.preview("drafted", rows=4)

    tv.build("copy", rows="people")
    tv.build(
        "items",
        rows="plain",
        explode="words",
        columns={"flip": call("work.flip", text="<<self.words[index]>>")},
    )
    tv.build("reds", rows="people", where="party = 'red'", columns=flipped)
    tv.build("others", rows="people", where="party <> 'red'")
    tv.build("pairs", rows="select id, flip, town from plain join people using (id)")
    for name, column in (("parties", "party"), ("towns", "town")):
        tv.build(
            name,
            rows=f"select {column}, list(text) as texts from people group by {column}",
            columns={"summary": call("work.joined", texts="<<self.texts[index]>>", label=name)},
        )
    tv.correct("parties", "red", "summary", "a quokka and others")
    tv.correct("parties", "blue", "summary", "boats and dogs")
    tv.build("ranked", rows="select id, lag(text) over (order by id desc) as before from people")
    near = {
        "window": call(
            "work.joined", texts="<<people.text[index::self.index-1:self.index]>>", label="window"
        ),
        "peers": call(
            "work.joined", texts="<<people.text[party::<<people.party[self.key]>>]>>", label="peers"
        ),
        "running": call("work.running", before="<<self.running[index::self.index-1:self.index]>>", text=TEXT),
        "everyone": call("work.everyone", texts="<<people.text>>").options(return_type="dataframe"),
        "nearest": call(
            "vectors.nearest",
            query="<<plain.vector[self.key]>>",
            vectors="<<plain.vector>>",
            values="<<people.text>>",
            k=6,
        ),
    }
    tv.build("near", rows="people", columns=near)
    generator = call("work.pieces", df="<<people.{id, text}>>").options(
        return_type="generator", changed_columns=["id", "n", "piece"]
    )
    tv.build("pieces", rows=generator, primary_key=["id", "n"], columns=flipped)
    tv.build("vocabulary", rows=call("work.vocabulary", texts="<<people.text>>"), primary_key="word")
    tv.ingest("numbers", pd.DataFrame({"n": [1]}), primary_key="n")
    tv.build("peeked", rows="numbers", columns={"all": call("work.peek", number="<<self.n[index]>>")})
    tv.build("parent", rows="people", columns={"one": call("work.spawn", key=ID, text=TEXT)})
    tv.build("keyless", rows="select text from people", primary_key=[])
    tv.build(
        "by_place", rows="keyless", columns={"flip": call("work.flip", text="<<keyless.text[self.index]>>")}
    )

    with suppress(ExecutionError):
        tv.build("never", rows="people", columns={"x": call("work.picky", text=TEXT)})
    tv.build("failing", rows="people", columns={"x": call("work.picky", text=TEXT)}, on_error="continue")
    downstream = {
        "flip": call("work.flip", text="<<failing.x[self.key]>>"),
        "doubtful": call("work.joined", texts="<<failing.id[x::'cats nap']>>", label="doubtful"),
    }
    tv.build("below", rows="failing", columns=downstream, on_error="continue")
    write(
        tv,
        "by_hand",
        {"id": [KEY, "cy@x.org"], "n": ["wombat", "fine"]},
        "id",
        dependencies="people",
        description="x",
    )
    tv.build("gone", rows="people", columns=flipped)
    tv.delete_table("gone")
    tv.rebuild_catalog()


def without_her(table):
    rows = [at for at, key in enumerate(table["id"]) if key != KEY]
    return {name: [str(values[at]) for at in rows] for name, values in table.items()}


def test_nothing_of_the_row_is_left_and_all_else_is_kept(tv, calls, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    with ModelServer() as server:
        fill(tv, server)
        kept = ["people", "plain", "copy", "items", "reds", "others", "pairs", "orphan", "by_hand"]
        before = {(t, i): cells(tv, t, instance_id=i) for t in kept for i in tv.get_table_instances(t)}
        explained = [("plain", "cy@x.org", "said"), ("items", ("di@x.org", 1), "flip")]
        explained += [("pairs", "ed@x.org", "flip"), ("parties", "green", "summary")]
        whys = [str(tv.explain(*cell)) for cell in explained]
        spend, was_stale = tv.get_dataframe("_calls").cost.sum(), set(tv.status().query("stale").table)
        findings = [each.process_id for each in tv.audit().findings]
        everything = b"".join(contents(tv.path).values())
        assert all(each.encode() in everything for each in SECRETS)

        planned = tv.forget("people", [KEY], dry_run=True)
        assert cells(tv, "people")["id"] == PEOPLE["id"]
        done = tv.forget("people", [KEY], reason=f"{KEY} asked")
        assert (done.tables, done.rows) == (planned.tables, 1)
        assert done.tables["near"].by_column == ("everyone", "nearest")
        assert done.tables["parties"].cost == 0.5

        assert traces(tv.path, *SECRETS) == {}
        assert tv.verify() == [] and [each.process_id for each in tv.audit().findings] == findings
        for (table, instance_id), then in before.items():
            assert without_her(now := cells(tv, table, instance_id=instance_id)) == without_her(then)
            assert KEY not in now["id"]
        assert [str(tv.explain(*cell)) for cell in explained] == whys
        assert tv.get_dataframe("_calls").cost.sum() == spend
        assert "cannot take dogs dig" in str(tv.explain("failing", "di@x.org", "x"))
        assert sorted(tv.get_dataframe("_corrections").reason) == [
            "",
            "[erased by forget]",
            "a slip",
            "checked",
        ]
        assert len(tv.get_table_instances("spawned")) == 6 and cells(tv, "spawned") == {"said": ["miws slee"]}
        fed = {"parties", "ranked", "near", "pieces", "vocabulary", "peeked"}
        assert set(tv.status().query("stale").table) == fed | was_stale

        status = tv.status()
        tv.rebuild_catalog()
        assert tv.verify() == [] and tv.status().equals(status)

        calls.take()
        asked = len(server.requests)
        TableVault(tv.path, "alice").refresh()
        assert len(server.requests) == asked
    assert sorted(calls.take(), key=str) == sorted(
        [
            ["parties", ["apples grow", "cats nap"]],
            ["window", ["boats float"]],
            *[["peers", ["apples grow", "cats nap"]]] * 2,
            *[["running", text] for text in PEOPLE["text"][3:]],
            *(["everyone", 5], ["pieces", 5], ["vocabulary", 5], ["peek", 1], ["picky", "dogs dig"]),
        ],
        key=str,
    )
    assert cells(tv, "parties")["summary"] == ["boats and dogs", "eels swim", "apples grow+cats nap"]
    assert traces(tv.path, *SECRETS) == {} and tv.verify() == []
