"""What a vault costs as it ages: time after many instances, space, and looking over a folder."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
import workload
from measure import Result, expect, scaled, timed

from tablevault import TableVault, call

SMALL = 20
REPEATS = 15


def history(folder: Path, scale: float) -> list[Result]:
    count = scaled(1_000, scale, 20)
    new, old = _aged(folder / "new", 0), _aged(folder / "old", count)
    docs, note = workload.documents(SMALL), workload.documents(1)
    key, answer = int(docs["id"][0]), workload.answers(docs)[0]
    actions: dict[str, Callable[[TableVault], object]] = {
        "opening the vault": lambda tv: workload.open_vault(tv.path),
        "`status`": lambda tv: expect("stale tables", tv.status()["stale"].tolist(), [False] * 3),
        "`explain`": lambda tv: expect("explained value", tv.explain("counts", key, "answer").value, answer),
        "a small write": lambda tv: workload.write(tv, "notes", note),
    }
    results = []
    for work, action in actions.items():
        # In turns, so that a drift in the machine's speed falls on both alike.
        pairs = [[_seconds(action, tv) for tv in (new, old)] for _ in range(REPEATS)]
        before, after = map(median, zip(*pairs, strict=True))
        measured = f"{after * 1000:.1f} ms against {before * 1000:.1f} ms in a new vault"
        results.append(Result(f"{work} after {count:,} instances", measured, after / before, at_most=1.5))
    return results


def start(folder: Path, scale: float) -> list[Result]:
    """Whole processes, on a vault with an ingested table, a computed one and a query."""
    tv = _aged(folder / "vault", 0)
    tv.build("long", rows="select id from counts where answer > 5")
    status = [sys.executable, "-m", "tablevault", "--vault", str(tv.path), "status", "--check"]

    def cpu(command: list[str]) -> float:
        with timed() as span:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return span.cpu

    pairs = [(cpu(status), cpu([sys.executable, "-c", "import pyarrow"])) for _ in range(REPEATS)]
    ours, bare = map(median, zip(*pairs, strict=True))
    measured = f"{ours * 1e3:.0f} ms against {bare * 1e3:.0f} ms of CPU"
    return [Result("`tablevault status`, against importing PyArrow", measured, ours / bare, at_most=2)]


def _length(text: str) -> int:
    return len(text)


def idle(folder: Path, scale: float) -> list[Result]:
    """Each table has a module of its own, as `build` writes it, and reads the table before it."""
    few, vaults = scaled(20, scale, 2), []
    for count in (few, 10 * few):
        vaults.append(tv := workload.new_vault(folder / str(count), workload.documents(SMALL)))
        for number in range(count):
            source = f"t{number - 1}" if number % 5 else "docs"
            tv.build(f"t{number}", rows=source, columns={"n": call(_length, text="<<docs.text[self.key]>>")})

    def cpu(tv: TableVault) -> float:
        with timed() as span:
            expect("the executions", tv.refresh(), [])
        return span.cpu

    small, large = map(median, zip(*([cpu(tv) for tv in vaults] for _ in range(5)), strict=True))
    work = f"a refresh with nothing to do, for {10 * few} tables against {few}"
    return [
        Result(work, f"{large * 1e3:.0f} ms against {small * 1e3:.0f} ms of CPU", large / small, at_most=12)
    ]


def _seconds(action: Callable[[TableVault], object], tv: TableVault) -> float:
    with timed() as span:
        action(tv)
    return span.seconds


def _aged(path: Path, instances: int) -> TableVault:
    """Three tables and so many more instances: a tenth are new documents, a tenth computed from them."""
    tv = workload.new_vault(path, workload.documents(SMALL, seed=instances // 10))
    workload.write(tv, "notes", workload.documents(1))
    workload.draft(tv, "counts", answer=workload.column("count"))
    workload.execute(tv, "counts", SMALL)
    for seed in reversed(range(instances // 10)):
        workload.write(tv, "docs", workload.documents(SMALL, seed))
        workload.execute(tv, "counts", SMALL)
        for number in range(8):
            workload.write(tv, "notes", workload.documents(1, 8 * seed + number))
    expect(
        "instances",
        sum(len(tv.get_table_instances(name)) for name in tv.get_tables()),
        3 + instances // 10 * 10,
    )
    return tv


def space(folder: Path, scale: float) -> list[Result]:
    docs = workload.documents(scaled(5_000, scale))
    tv = workload.new_vault(folder / "vault", docs)
    saved = workload.column("save", name="<<self.id[index]>>", folder="~artifact_folder~")
    steady = {"loud": workload.column("shout"), "file": {**saved, "dtypes": {"file": "artifact_string"}}}
    for more in range(20):
        workload.draft(tv, "counts", ("id",), **steady, answer=workload.column("count_plus", more=more))
        workload.execute(tv, "counts", len(docs) * (1 if more else 3))
        workload.check(tv, "counts", [answer + more for answer in workload.answers(docs)])
        if not more:
            first = _files(tv.path)
    added = [path for inode, path in _files(tv.path, tv.path / "tables").items() if inode not in first]

    def holds_steady_cells(path: Path) -> bool:
        if path.parent.name == "data":
            return bool({"id", *steady} & set(pq.read_schema(path).names))
        return "artifacts" in path.relative_to(tv.path).parts

    calls = 19 * len(docs)
    records = [path for path in added if path.parent == tv.path / "metadata" / "calls"]
    expect("call records", sum(pq.read_metadata(path).num_rows for path in records) >= calls, True)
    beside = _size(records) - sum(map(_value_size, records))
    return [
        Result(
            f"20 instances of {len(docs):,} rows: new space for unchanged columns and artifacts",
            f"each later instance adds {_size(added) / 19_000:,.0f} kB in all",
            _size(list(filter(holds_steady_cells, added))),
            " bytes",
            at_most=0,
        ),
        Result("a call's record, beside its value", f"{calls:,} calls", beside / calls, " bytes", at_most=40),
    ]


def _files(*folders: Path) -> dict[int, Path]:
    """One path for each file, however many links it has. The last folder's paths are preferred."""
    return {path.stat().st_ino: path for folder in folders for path in folder.rglob("*") if path.is_file()}


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _value_size(path: Path) -> int:
    groups = pq.read_metadata(path).to_dict()["row_groups"]
    columns = [column for group in groups for column in group["columns"]]
    return sum(column["total_compressed_size"] for column in columns if column["path_in_schema"] == "value")


def folder(place: Path, scale: float) -> list[Result]:
    texts = {
        f"{number:05}.txt": text.strip()
        for number, text in enumerate(workload.documents(scaled(20_000, scale))["text"])
    }
    for name, files in (("one", {"a.txt": "a"}), ("all", texts)):  # the first only loads the readers
        (place / name).mkdir()
        for file_name, text in files.items():
            (place / name / file_name).write_text(text)
        tv = workload.open_vault(place / f"vault-{name}")
        with timed() as first:
            tv.ingest("docs", place / name)
    docs = tv.get_dataframe("docs")
    expect("texts", dict(zip(docs["file_name"], docs["text"], strict=True)), texts)
    with timed() as again:
        operations = workload.open_vault(tv.path).refresh()
    expect("operations of the refresh", operations, [])
    measured = f"{again.seconds:.2f} s against {first.seconds:.2f} s to ingest"
    work = f"`refresh` of {len(texts):,} unchanged files"
    return [Result(work, measured, 100 * again.seconds / first.seconds, "%", at_most=15)]


def forget(folder: Path, scale: float) -> list[Result]:
    """Each single correction makes an instance, and each instance must lose the row."""
    rows, costs = scaled(100_000, scale, 2000), {}
    for count in (10, scaled(1000, scale, 20)):
        tv = workload.new_vault(folder / str(count), workload.documents(rows))
        workload.draft(tv, "counts", answer=workload.column("count"))
        workload.execute(tv, "counts", rows)
        for key in range(count):
            tv.correct("counts", key, "answer", -1)
        with timed() as span:
            report = tv.forget("docs", [rows - 1])
        expect("the instances that lost the row", report.tables["counts"].instances, count + 1)
        costs[count] = span.cpu
    (few, early), (many, late) = costs.items()
    work = f"forget 1 of {rows:,} rows after {many:,} single corrections, against {few}"
    return [Result(work, f"{late:.1f} s against {early:.1f} s of CPU", late / early, at_most=3)]
