"""Eight processes and eight threads at once: no lost write, torn read, deadlock or raw error."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from guarantees import crowd
from guarantees.faults import SOAK

from tablevault import TableVault, call

pytestmark = pytest.mark.usefixtures("unflushed")
ROUNDS = 1 + 2 * SOAK


@pytest.mark.timeout(600 * ROUNDS)
def test_processes_and_threads_share_a_vault(tv):
    tv.create_code_module("work", text=crowd.CODE)
    tv.ingest("source", crowd.stamped(0), primary_key="id")
    columns = {name: call("work.double", value=f"<<source.{name}[self.key]>>") for name in "ab"}
    tv.build("doubled", rows="source", columns=columns)
    tv.ingest("checked", crowd.unchecked(0), primary_key="id")
    first = {each for table in tv.get_tables() for each in tv.get_table_instances(table)}
    with ExitStack() as stack:
        children = []
        for number in range(8):
            command = [sys.executable, "-m", "guarantees.crowd", tv.path, str(number), str(ROUNDS)]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        assert [child.stdout.readline() for child in children] == ["ready\n"] * 8
        for child in children:
            child.stdin.close()
        with ThreadPoolExecutor(8) as pool:
            reports = list(pool.map(lambda number: crowd.work(tv, number, ROUNDS), range(8, 16)))
        assert [child.wait() for child in children] == [0] * 8
        reports = [*(json.loads(child.stdout.read()) for child in children), *reports]
    assert list(tv.get_dataframe("checked")["a"]) == [report["corrected"] for report in reports]
    stamps = [1000 * (number + 1) + turn for number in range(16) for turn in range(ROUNDS)]
    assert sorted(tv.get_dataframe("growing")["id"]) == stamps
    added, deleted = ([each for report in reports for each in report[name]] for name in ("added", "deleted"))
    left = {each for table in tv.get_tables() for each in tv.get_table_instances(table)}
    assert left == {*first, *added} - set(deleted)
    assert len(deleted) == len(set(deleted)) > 0
    assert (tv.get_active_processes(), tv.verify()) == ({}, [])
    assert os.listdir(tv.path / "metadata/work") == []
    tv.push(remote := tv.path.with_name("remote"))
    (clone := TableVault(tv.path.with_name("clone"), "bob")).pull(remote)
    assert {each for table in clone.get_tables() for each in clone.get_table_instances(table)} == left


def test_threads_can_create_one_vault_and_one_table_at_once(tmp_path):
    def create(number):
        tv = TableVault(tmp_path / "new", f"worker{number}")
        return tv.ingest("rows", crowd.stamped(number), version=f"v{number}")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(create, range(8)))
    tv = TableVault(tmp_path / "new", "alice")
    assert (len(tv.get_table_instances("rows")), tv.verify()) == (8, [])
