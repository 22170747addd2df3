"""One of several workers that write, execute, delete and read at once."""

import json
import random
import sys
from contextlib import suppress

import pandas as pd
from guarantees.faults import skip_flushes
from support import wait_until

from tablevault import ExecutionError, LockError, NotFoundError, TableVault, call

CODE = "def double(value):\n    return 2 * value\n"


def stamped(stamp):
    """Every cell is the same, so a read that mixes two instances shows."""
    return pd.DataFrame({"id": [1, 2, 3], "a": stamp, "b": stamp})


def unchecked(stamp):
    return pd.DataFrame({"id": range(16), "a": 0, "b": stamp})


def work(tv, number, rounds):
    """Gives the instances that it added and deleted. Any error but a refusal ends it."""
    dice, added, deleted = random.Random(number), [], []

    def commit(process_id):
        process = tv.get_process(process_id)
        assert process.status == "succeeded"
        added.append(process.instance_id)

    def build(table, source):
        columns = {name: call("work.double", value=f"<<{source}.{name}[self.key]>>") for name in "ab"}
        commit(tv.build(table, rows=source, columns=columns))

    def delete(table):
        if candidates := tv.get_table_instances(table)[1:]:  # the first stays, so there is always one to read
            tv.delete_instance(table, instance_id := dice.choice(candidates))
            deleted.append(instance_id)

    def read(table):
        frame = tv.get_dataframe(table)
        assert len(frame) == 3 and len({*frame["a"], *frame["b"]}) == 1, frame

    def correct(stamp):
        """Each worker has a row of its own, while all of them ingest the table again and again."""
        commit(tv.correct("checked", number, "a", stamp))
        corrected[number] = stamp
        commit(tv.ingest("checked", unchecked(stamp)))

    own, corrected = f"own{number}", {}
    for turn in range(rounds):
        stamp = 1000 * (number + 1) + turn
        commit(tv.ingest(own, stamped(stamp), primary_key="id"))
        build(f"{own}-doubled", own)
        assert list(tv.get_dataframe(f"{own}-doubled")["a"]) == [2 * stamp] * 3
        actions = [
            lambda stamp=stamp: commit(tv.ingest("source", stamped(stamp))),
            lambda: build("doubled", "source"),
            lambda: delete("source"),
            lambda: delete("doubled"),
            lambda: TableVault(tv.path, tv.author).gc(),
        ]
        for action in dice.sample(actions, len(actions)):
            attempt(action)
            read("source")
            read("doubled")
        other_writes(tv, own, commit)
        commit(tv.ingest("growing", pd.DataFrame({"id": [stamp]}), primary_key="id", mode="append"))
        attempt(lambda stamp=stamp: correct(stamp))
        if number % 8 == 0:
            attempt(lambda: tv.push(tv.path.with_name("remote")))
        tv.rename_table(f"{own}-doubled", f"{own}-{turn}")
        if turn < rounds - 1:
            deleted += tv.get_table_instances(f"{own}-{turn}")
            tv.delete_table(f"{own}-{turn}")
    return {"added": added, "deleted": deleted, "corrected": corrected.get(number, 0)}


def other_writes(tv, own, commit):
    """The rest of the writes, on the worker's own tables, beside everyone else's."""
    table = f"{own}-doubled"
    commit(tv.correct(table, 1, "a", -1))
    commit(tv.withdraw_correction(table, 1, "a"))
    commit(tv.confirm(table, 2, "a"))
    tv.promote(table, "base")
    tv.promote(table, "base")  # it is the current one already
    commit(tv.ingest(own, pd.DataFrame({"id": [1, 4], "a": -1}), mode="upsert"))
    tv.create_instance(table, external=True)
    commit(tv.write_instance(tv.get_dataframe(table).assign(b=[0, 1, 2]), table))
    tv.create_code_module(own, text="def fail(value):\n    raise ValueError\n")
    tv.create_instance(table, copy=True)
    tv.delete_builder_file(table, "b")
    text = tv.get_builders(table)["a"].replace("work", own).replace("double\n", "fail\n")
    tv.create_builder_file(table, "a", text=text)
    paused = tv.generate_process_id()
    with suppress(ExecutionError):
        tv.execute_instance(table, on_error="pause", process_id=paused)
    with suppress(ExecutionError):
        tv.resume_process(paused)
    tv.stop_process(paused)
    tv.delete_code_module(own)
    tv.create_table(f"{own}-some")
    tv.build(f"{own}-some", rows=own, where="id > 1")
    tv.delete_table(f"{own}-some")
    commit(tv.ingest(f"{own}-people", stamped(7), primary_key="id"))
    report = wait_until(lambda: attempt(lambda: tv.forget(f"{own}-people", [2])))  # a push may hold the rows
    assert report.rows <= 1  # in a later round, the ingest has left it out
    assert list(tv.get_dataframe(f"{own}-people")["id"]) == [1, 3]


def attempt(action):
    try:
        return action()
    except LockError:
        pass
    except NotFoundError as error:  # another worker may delete the chosen instance first
        if "was deleted" not in str(error):
            raise


if __name__ == "__main__":
    skip_flushes()
    path, number, rounds = sys.argv[1:]
    tv = TableVault(path, f"worker{number}")
    tv.get_dataframe("source")
    print("ready", flush=True)
    sys.stdin.read()
    print(json.dumps(work(tv, int(number), int(rounds))))
