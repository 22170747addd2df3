"""One of several workers that write, execute, delete and read at once."""

import json
import random
import sys

import pandas as pd
from guarantees.faults import skip_flushes

from tablevault import LockError, NotFoundError, TableVault, call

CODE = "def double(value):\n    return 2 * value\n"


def stamped(stamp):
    """Every cell is the same, so a read that mixes two instances shows."""
    return pd.DataFrame({"id": [1, 2, 3], "a": stamp, "b": stamp})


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

    own = f"own{number}"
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
        tv.rename_table(f"{own}-doubled", f"{own}-{turn}")
        if turn < rounds - 1:
            deleted += tv.get_table_instances(f"{own}-{turn}")
            tv.delete_table(f"{own}-{turn}")
    return {"added": added, "deleted": deleted}


def attempt(action):
    try:
        action()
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
