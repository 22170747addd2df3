import time

import pytest
from support import write_docs

from tablevault import TableVault, call
from tablevault.progress import describe
from tablevault.store.records import Tally

COLUMNS = {"chunks": call("documents.split_text", text="<<docs.text[self.key]>>")}


@pytest.mark.parametrize(
    ("tally", "rate", "line"),
    [
        (Tally(), 0, "labels: working"),
        (Tally(total=10, reused=4, builder="genre"), 0, "labels.genre: 4/10 done, 4 reused, 0 failed"),
        (
            Tally(total=2000, computed=900, reused=98, failed=2, cost=1.5),
            12.5,
            "labels: 1,000/2,000 done, 98 reused, 2 failed, 12.5/s, 1:20 left, $1.50",
        ),
        (
            Tally(total=101, computed=1, unpriced=1),
            0.02,
            "labels: 1/101 done, 0 reused, 0 failed, 1.2/min, 1:23:20 left, cost unknown",
        ),
    ],
)
def test_the_line_has_counts_rate_time_left_and_cost(tally, rate, line):
    assert describe("labels", tally, rate) == line


def test_the_library_is_silent_when_piped(tv, capfd):
    write_docs(tv, 3)
    tv.build("out", rows="docs", columns=COLUMNS)
    assert capfd.readouterr() == ("", "")


def test_a_new_vault_is_announced_to_someone_who_watches(tmp_path, capfd):
    write_docs(TableVault(tmp_path / "new", progress=True), 1)
    assert capfd.readouterr().err.startswith(f"{tmp_path / 'new'} is a new vault\n")
    TableVault(tmp_path / "new", progress=True)
    assert capfd.readouterr() == ("", "")


def test_asked_for_in_a_pipe_it_gives_one_summary_line_on_stderr(tv, capfd):
    write_docs(tv, 3)
    slow = call(lambda text: time.sleep(0.15), text="<<docs.text[self.key]>>")
    TableVault(tv.path, progress=True).build("out", rows="docs", columns={"slow": slow})
    out, err = capfd.readouterr()
    [line] = err.splitlines()
    assert (out, line.startswith("out: succeeded"), "3 computed, 0 reused" in line) == ("", True, True)
