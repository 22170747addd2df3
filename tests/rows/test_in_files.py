"""Queries and the short file, in a workflow folder and on the command line."""

import subprocess
import sys

import pytest
from support import cells

from tablevault import ArgumentError, BuilderError, NotFoundError

LOUD = """\
loud:
  builder_type: ColumnBuilder
  code_module: work
  python_function: ask
  arguments:
    prompt: <<docs.text[self.key]>>
party: <<meta.party[self.key]>>
"""
FILES = {
    "kept.yaml": f"rows: docs\nwhere: id > 1\n{LOUD}",
    "a_totals/index.yaml": "builder_type: SQLBuilder\nquery: select party, count(*) n from kept group by 1",
    "b_nested/table.yaml": "rows: from a_totals\nsamples: 2\ncolumns:\n  again: <<a_totals.n[self.key]>>",
    "c_mixed/index.yaml": "builder_type: SQLBuilder\nquery: select id from kept",
    "c_mixed/columns.yaml": LOUD,
    "settings.yaml": "rows: all\ncolour: red",
    "notes/other.yaml": "not: [even, yaml",
}


@pytest.fixture
def flow(tv, ingest, tmp_path):
    ingest("docs", id=[1, 2, 3], text=["a", "b", "c"])
    ingest("meta", id=[1, 2, 3], party=["red", "blue", "blue"])

    def flow(changes=()):
        for name, text in (FILES | dict(changes)).items():
            (path := tmp_path / "flow" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return tv.run(tmp_path / "flow")

    return flow


def test_a_workflow_of_queries_and_short_files_runs_upstream_first_and_then_rests(tv, flow, calls):
    assert len(flow()) == 4 and len(calls.take()) == 4
    assert (
        cells(tv, "kept") == cells(tv, "c_mixed") == {"id": [2, 3], "loud": ["B", "C"], "party": ["blue"] * 2}
    )
    assert cells(tv, "b_nested") == {"party": ["blue"] * 2, "n": [2, 2], "sample": [0, 1], "again": [2, 2]}
    assert flow() == [] and not tv.status()["stale"].any()
    flow({"kept.yaml": f"rows: docs\nwhere: id > 0\n{LOUD}"})
    assert cells(tv, "a_totals")["n"] == [2, 1] and calls.take() == ["a", "a"]


@pytest.mark.parametrize(
    ("name", "text", "error", "message"),
    [
        (
            "z.yaml",
            f"rows: kept\nwher: id > 1\n{LOUD}",
            BuilderError,
            'z.yaml, line 2: .*Did you mean "where"',
        ),
        ("z.yaml", "rows: select prty from kept", NotFoundError, 'Did you mean "party"'),
        ("z.yaml", "rows: kept\nexplode: lod", ArgumentError, 'z.yaml, line 1: .*Did you mean "loud"'),
        ("z/columns.yaml", f"where: id > 1\n{LOUD}", BuilderError, "rows is missing"),
    ],
)
def test_a_slip_in_a_later_table_stops_the_run_before_any_call(tv, flow, calls, name, text, error, message):
    with pytest.raises(error, match=message):
        flow({name: text})
    assert calls.take() == []


def test_the_command_line_takes_the_options_as_flags_or_from_the_file(tv, flow, tmp_path):
    def build(*arguments):
        command = [sys.executable, "-m", "tablevault", "--vault", tv.path, "build", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    (file := tmp_path / "kept.yaml").write_text(FILES["kept.yaml"])
    assert build("kept", file, "--samples", "2").returncode == 0
    assert (
        build(
            "parties", "--rows", "select party, id from meta", "--where", "id < 3", "--primary-key", "party"
        ).returncode
        == 0
    )
    assert cells(tv, "kept")["loud"] == ["B", "B", "C", "C"] and cells(tv, "parties")["id"] == [2, 1]
    assert "--rows" in build("nothing").stderr
