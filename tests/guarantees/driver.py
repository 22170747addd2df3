"""A warm process that forks a victim for each fault, and checks the vault that the victim leaves.

It reads one request a line and answers in one line. Forking here, and not in the test run, keeps
other tests' threads and locks out of the victims.
"""

import gc
import json
import os
import random
import shutil
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

from guarantees.disks import copy_with_links, holding
from guarantees.faults import SOAK, Faults, refuse_links, skip_flushes
from guarantees.writes import WRITES, state
from support import Calls

from tablevault import StorageError, TableVault
from tablevault.store.records import FORMAT


class Trials:
    """One kind of write, tried again and again from the same start."""

    def __init__(self, folder, name, links):
        self.write, self.links = WRITES[name], links
        self.root, self.start = folder / "vault", folder / "start"
        self.calls, self.report = folder / "calls", folder / "report"
        os.environ["TABLEVAULT_TEST_CALLS"] = str(self.calls)
        if self.write.prepare:
            self.write.prepare(self.open())
            copy_with_links(self.root, self.start)
        self.remote, self.first_remote = folder / "remote", folder / "first-remote"
        if self.remote.exists():
            shutil.copytree(self.remote, self.first_remote)
        self.before = state(self.open())
        self.reset(self.start)
        self.write.do(tv := self.open())
        self.after, self.needed = state(tv), Counter(Calls(self.calls).all())
        self.points = 0

    def open(self, **options):
        return TableVault(self.root, "alice", **options)

    def reset(self, start):
        shutil.rmtree(self.root)
        self.calls.write_text("")
        shutil.rmtree(self.remote, ignore_errors=True)
        if self.first_remote.exists():
            shutil.copytree(self.first_remote, self.remote)
        if start.exists():
            copy_with_links(start, self.root)

    def victim(self, action, kind=None, at=0):
        """Run an action in a new process. Gives how it ended, and its steps if it lived."""
        self.report.unlink(missing_ok=True)
        gc.collect()  # a SQLite connection must not cross a fork
        if (pid := os.fork()) == 0:
            try:
                signal.alarm(120)
                if not self.links:
                    refuse_links()
                (faults := Faults(self.root, kind, at)).install()
                try:
                    action()
                    outcome = "returned"
                except (StorageError, KeyboardInterrupt) as error:
                    outcome = type(error).__name__
                except BaseException:
                    outcome = traceback.format_exc()
                self.report.write_text(json.dumps([outcome, faults.steps]))
            finally:
                os._exit(0)
        if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL:
            self.points += 1
            return "killed", []
        return json.loads(self.report.read_text())

    def do(self):
        self.write.do(self.open())

    def steps(self):
        self.reset(self.start)
        outcome, steps = self.victim(self.do)
        assert outcome == "returned", outcome
        return steps

    def check(self, outcome):
        """The vault is wholly before or wholly after, is sound, and goes on working."""
        tv = self.open()
        found = state(tv)
        interrupted = [each for each in tv.get_active_processes().values() if each.status == "interrupted"]
        if outcome == "returned":
            assert found == self.after, f"it returned, but left {found}"
        elif outcome == "StorageError" and self.before != self.after:
            assert found != self.after, "it raised, but took effect"
        if interrupted:
            empty = {"instances": [], "drafts": {}, "corrections": 0}  # a table made for the operation
            visible = {name: each for name, each in found.items() if each != empty}
            assert visible | {"active": []} == self.before | {"active": []}, f"half done: {found}"
        else:
            assert found in (self.before, self.after), f"half done: {found}"
        assert tv.verify() == []
        assert found == self.before or tv.get_descriptions()["format"] == FORMAT

        if interrupted:
            tv = self.open(restart=True)
        elif found == self.before:
            self.write.do(tv)
        else:
            tv.create_code_module("later", text="")
            found["code"]["later"] = ""
        assert state(tv) == (found if "later" in found["code"] else self.after)
        self.write.then(tv)
        assert SOAK < 2 or tv.verify() == []
        assert os.listdir(self.root / "metadata/work") == []
        assert not self.write.erases or holding(self.root, self.write.erases) == []
        made = Counter(Calls(self.calls).all())
        in_flight = 0 if outcome in ("returned", "KeyboardInterrupt") else 1
        assert made >= self.needed and (made - self.needed).total() <= in_flight, f"calls: {made}"


def chosen(steps, kind, stride, seed):
    """One step in `stride`; in the work folder, which no reader sees, fewer. A soak takes them all."""
    if (1 if kind == "kill" else 2) <= SOAK:
        return list(enumerate(steps, 1))
    own = [each for each in enumerate(steps, 1) if " metadata/work/" in each[1]]
    seen = [each for each in enumerate(steps, 1) if each not in own]
    return sorted([*seen[seed % stride :: stride], *own[seed % (12 * stride) :: 12 * stride]])


def during_write(trials, kind, stride):
    steps, dice = trials.steps(), random.Random(SOAK)
    for at, step in chosen(steps, kind, stride, len(steps)):
        trials.reset(trials.start)
        outcome, _ = trials.victim(trials.do, kind, at)
        if kind == "kill" and dice.random() < 0.3:
            trials.victim(trials.open, "kill", dice.randint(1, 12))
        yield f"step {at} ({step})", outcome


def during_recovery(trials, kind, stride):
    """Kill the write after each of its calls and commits, then its recovery at each step."""
    crashed = trials.start.with_name("crashed")
    steps = list(enumerate(trials.steps(), 1))
    firsts = [at for at, step in steps if step.startswith(("commit", "write ("))]
    moved = [at for at, step in steps if step.startswith("replace tables") or "replace metadata/arch" in step]
    decisive = max(at for at in firsts if at < moved[-1])
    for first in firsts if SOAK > 1 else sorted({decisive, max(at for at in firsts if at < decisive)}):
        trials.reset(trials.start)
        trials.victim(trials.do, "kill", first)
        shutil.rmtree(crashed, ignore_errors=True)
        copy_with_links(trials.root, crashed)
        calls = trials.calls.read_text()
        for at, step in chosen(trials.victim(trials.open)[1], kind, stride, first):
            trials.reset(crashed)
            trials.calls.write_text(calls)
            yield f"step {first}, then recovery's {at} ({step})", trials.victim(trials.open, kind, at)[0]


def serve(folder, write, kind, stride, recovery, links):
    trials, failures, outcomes = Trials(Path(folder), write, links), [], Counter()
    for place, outcome in (during_recovery if recovery else during_write)(trials, kind, stride):
        try:
            assert "\n" not in outcome, outcome
            outcomes[outcome] += 1
            trials.check(outcome)
        except Exception:
            failures.append(f"{place}: {traceback.format_exc(-3)}")
    return {"kills": trials.points, "outcomes": outcomes, "failures": failures}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    skip_flushes()
    for line in sys.stdin:
        gc.collect()
        gc.freeze()  # keeps the collection before each fork short
        try:
            answer = serve(**json.loads(line))
        except Exception:
            answer = {"kills": 0, "outcomes": {}, "failures": [traceback.format_exc()]}
        print(json.dumps(answer), flush=True)
