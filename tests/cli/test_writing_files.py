"""`export` and `sql` to files and to standard output."""

import os
from pathlib import Path

import pyarrow.parquet as pq
from support import write_docs


def test_export_takes_columns_and_a_condition(cli, tv):
    write_docs(tv, 3)
    assert cli("export", "docs", "-", "-c", "text", "--where", "id = 1") == '{"text": "text 1"}\n'
    assert cli("export", "docs", "out/d.csv", "--no-provenance") == f"{Path('out/d.csv').resolve()}\n"
    assert os.listdir("out") == ["d.csv"]
    assert len(cli.json("export", "docs", "set", "--format", "huggingface")) == 3
    assert "--format jsonl" in cli.error("export", "docs", "-", "--json")


def test_sql_writes_csv_jsonl_and_parquet(cli, tv):
    write_docs(tv, 1)
    query = "select 9007199254740993 as n, '=1' as f, [{'role': text}] as m from docs"
    query += " union all select null, '', []"
    assert cli("sql", query, "--format", "jsonl").splitlines() == [
        '{"n": 9007199254740993, "f": "=1", "m": [{"role": "text 0"}]}',
        '{"n": null, "f": "", "m": []}',
    ]
    assert cli("sql", f"select n, f from ({query})", "--format", "csv", "--raw").split() == [
        "n,f",
        "9007199254740993,=1",
        ',""',
    ]
    cli("export", "docs", "out/r.parquet")
    assert cli("sql", query, "-o", "out/r.parquet") == f"{Path('out/r.parquet').resolve()}\n"
    assert pq.read_table("out/r.parquet").to_pydict() == {
        "n": [9007199254740993, None],
        "f": ["=1", ""],
        "m": [[{"role": "text 0"}], []],
    }
    assert os.listdir("out") == ["r.parquet"]  # the export's provenance no longer describes it


def test_sql_checks_where_it_writes_before_it_runs(cli, tv):
    assert "does not tell the format" in cli.error("sql", "bad", "-o", "r.txt")
    assert "inside the vault" in cli.error("sql", "bad", "-o", "vault/r.csv")
    assert "starts with s3://" in cli.error("sql", "bad", "-o", "ftp://b/r.csv")
    assert "format is one of" in cli.error("sql", "bad", "--format", "prov")
    assert "CSV only" in cli.error("sql", "bad", "--raw")


def test_ingest_takes_several_files_a_mode_and_standard_input(cli, tmp_path):
    cli("init")
    for name, key in (("a.csv", 1), ("b.csv", 2)):
        (tmp_path / name).write_text(f"id\n{key}\n")
    cli("ingest", "t", tmp_path / "a.csv", tmp_path / "b.csv", "--key", "id")
    assert "1 row added" in cli("ingest", "t", "-", "--mode", "append", stdin="id\n2\n3\n")
    assert cli.json("sql", "select sum(id) as n from t") == [{"n": 6}]
