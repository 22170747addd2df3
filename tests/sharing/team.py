"""A small workflow that several vaults share."""

import re
import shutil

import pandas as pd
from support import cells, module

from tablevault import TableVault, call

CODE = """
from tablevault import report_usage

def label(text):
    report_usage(cost=0.25)
    return note(text).upper()
"""


def open_vault(folder, author):
    return TableVault(folder / author, author)


def add(tv, texts, mode="append", table="docs"):
    tv.ingest(
        table, pd.DataFrame({"id": list(texts), "text": list(texts.values())}), primary_key="id", mode=mode
    )


def label(tv, table="labels", prompt="<<docs.text[self.key]>>", **options):
    return tv.build(table, rows="docs", columns={"label": call("work.label", text=prompt)}, **options)


def start(tv, texts=None):
    add(tv, texts or {1: "one", 2: "two"})
    module(tv, CODE)
    label(tv)


def column(tv, table, name):
    found = cells(tv, table)
    return dict(zip(found["id"], found[name], strict=True))


def exchange(*vaults):
    for tv in vaults:
        tv.push()
    for tv in vaults:
        tv.pull()


def said(tv, process_id):
    return tv.get_process(process_id).summary()


def stale(tv):
    return tv.status().query("stale")["table"].tolist()


def ledger(tv):
    found = tv.sql(
        "select author, count(*) n, sum(cost) paid from _calls where not is_index group by 1 order by 1"
    )
    return found.to_numpy().tolist()


def shared_state(tv):
    """All that vaults must agree on, once each has pushed and pulled."""
    tables = {}
    for name in tv.get_tables():
        tables[name] = [(each, cells(tv, name, instance_id=each)) for each in tv.get_table_instances(name)]
    corrections = tv.sql("select correction_id, state from _corrections order by all").to_numpy().tolist()
    return tables, corrections, ledger(tv), tv.get_code_modules(), tv.status()["current"].dropna().tolist()


def unpack(remote, folder):
    """Every object of a remote's folder as a file of its own, so that each can be decoded and searched."""
    shutil.copytree(remote, folder)
    for number, path in enumerate([each for each in folder.rglob("*") if each.is_file()]):
        data = path.read_bytes()
        marks = [found.start() for found in re.finditer(b"PAR1", data)]
        for start, stop in zip(marks[::2], marks[1::2], strict=True):
            (folder / f"{number}-{start}.parquet").write_bytes(data[start : stop + 4])
        if marks:
            path.write_bytes(data.replace(b"PAR1", b""))
