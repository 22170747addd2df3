"""What a small change costs in a large table, and the memory that large tables take."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import workload
from measure import Result, expect, in_fresh_process, peak_memory, scaled, timed

from tablevault import TableVault, call

REPEATS = 15
DOCUMENT_BYTES = 15_000
DIMENSIONS = 768


def _files(root: Path) -> Iterator[os.stat_result]:
    return (os.stat(os.path.join(folder, name)) for folder, _, names in os.walk(root) for name in names)


def _disk(root: Path) -> int:
    return sum({each.st_ino: each.st_size for each in _files(root)}.values())


def _counted(path: Path, rows: int) -> tuple[TableVault, list[int]]:
    """A vault with the row workload's two tables, and their keys."""
    tv = workload.new_vault(path, docs := workload.documents(rows))
    workload.draft(tv, "counts", answer=workload.column("count"))
    workload.execute(tv, "counts", rows)
    return tv, docs["id"].tolist()


def _in_turns(*actions: Callable[[int], object]) -> list[float]:
    """The median time of each, so that a drift in the machine's speed falls on all alike."""

    def seconds(action: Callable[[int], object], number: int) -> float:
        with timed() as span:
            action(number)
        return span.seconds

    rounds = [[seconds(action, number) for action in actions] for number in range(REPEATS)]
    return [median(each) for each in zip(*rounds, strict=True)]


def correction(folder: Path, scale: float) -> list[Result]:
    sizes = [1_000, scaled(100_000, scale, 1_000), scaled(1_000_000, scale, 1_000)]
    vaults = [_counted(folder / str(number), rows) for number, rows in enumerate(sizes)]
    (aged, keys), many = vaults[1], scaled(2_000, scale, 20)
    results = []
    for table, column, value in (("counts", "answer", -1), ("docs", "text", "corrected")):
        before = _disk(aged.path)
        aged.correct(table, keys[len(keys) // 2], column, value)
        work = f"one correction of `{column}` in {sizes[1]:,} rows: new space"
        results.append(
            Result(work, "with its records", (_disk(aged.path) - before) / 1e3, " kB", at_most=100)
        )
    for key in keys[:: len(keys) // many][:many]:
        aged.correct("counts", key, "answer", -2)

    def correcting(tv: TableVault, keys: list[int]) -> Callable[[int], object]:
        return lambda number: tv.correct("counts", keys[len(keys) * number // REPEATS + 1], "answer", -3)

    small, after, long = _in_turns(*(correcting(*each) for each in vaults))
    for tv, _ in vaults:
        expect("corrected cells", int((tv.get_dataframe("counts")["answer"] == -3).sum()), REPEATS)
    for work, seconds in ((f"in {sizes[2]:,} rows", long), (f"after {many:,} corrections", after)):
        measured = f"{seconds * 1000:.0f} ms against {small * 1000:.0f} ms in a new table of 1,000"
        results.append(Result(f"a correction {work}", measured, seconds / small, at_most=1.5))
    return [*results, *_among_artifacts(folder)]


def _among_artifacts(folder: Path) -> Iterator[Result]:
    _write_documents(folder / "files", 1_000, 100)
    (tv := workload.open_vault(folder / "artifacts")).ingest("docs", folder / "files")
    (other := folder / "other.txt").write_text("another file")
    for column, value in (("text", "corrected"), ("artifact_name", str(other))):
        before = sum(1 for _ in _files(tv.path))
        tv.correct("docs", _name(500), column, value)
        added = sum(1 for _ in _files(tv.path)) - before
        yield Result(
            f"a correction of `{column}` among 1,000 artifacts", "links count too", added, " files", 19
        )


def _name(number: int) -> str:
    return f"{number // 1000:03}/{number:06}.txt"


def _write_documents(folder: Path, count: int, size: int = DOCUMENT_BYTES) -> None:
    """Each has words of its own, in random order, so that it compresses as prose does."""
    random = np.random.default_rng(0)
    words = np.array([random.bytes(3).hex().encode() + b" " for _ in range(5_000)])
    for number in range(count):
        (path := folder / _name(number)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(words[random.integers(len(words), size=size // 7)].tobytes().strip())


def length(text: str) -> int:
    return len(text)


def shout(text: str) -> str:
    return text.upper()


def _step(path: Path, action: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """In a fresh process: its seconds, and the process's peak memory in MB."""
    tv = workload.open_vault(path)
    with timed() as span:
        action(tv, *arguments)
    return span.seconds, peak_memory() / 1e6


def _ingest(tv: TableVault, source: Path, key: str | None = None) -> None:
    tv.ingest("docs", source, primary_key=key)


def _build(tv: TableVault, function: Callable[[Any], Any], count: int, column: str = "text") -> None:
    done = tv.build(
        "out", rows="docs", columns={"answer": call(function, text=f"<<docs.{column}[self.key]>>")}
    )
    expect("calls", tv.get_process(done).computed, count)


def _everyday(paths: list[Path], counts: list[int]) -> tuple[dict[str, list[float]], float]:
    vaults = [(workload.open_vault(path), count) for path, count in zip(paths, counts, strict=True)]
    actions: dict[str, Callable[[TableVault, str], object]] = {
        "`rows=5`": lambda tv, key: expect("rows", len(tv.get_dataframe("docs", rows=5)), 5),
        "`explain`": lambda tv, key: expect("state", tv.explain("out", key, "answer").state, "computed"),
        "`correct`": lambda tv, key: tv.correct("out", key, "answer", "corrected"),
    }

    def on(
        action: Callable[[TableVault, str], object], tv: TableVault, count: int
    ) -> Callable[[int], object]:
        return lambda number: action(tv, _name(count * number // REPEATS))

    times = {name: _in_turns(*(on(action, *each) for each in vaults)) for name, action in actions.items()}
    return times, peak_memory() / 1e6


def long_documents(folder: Path, scale: float) -> list[Result]:
    counts, results = [min(1_000, count := scaled(100_000, scale)), count, 2 * count], []
    for number, count in enumerate(counts):
        _write_documents(files := folder / f"files-{number}", count)
        steps = {"ingest from files": (_ingest, files), "build": (_build, shout, count)}
        for work, step in steps.items():
            seconds, memory = in_fresh_process(_step, folder / str(number), *step)
            work = f"{count:,} documents of 15 kB: {work}, peak memory"
            results += [Result(work, f"in {seconds:.0f} s", memory, " MB", at_most=700)] if number else []
    times, memory = in_fresh_process(_everyday, [folder / "0", folder / "1"], counts[:2])
    for work, (few, many) in times.items():
        measured = f"{many * 1000:.0f} ms against {few * 1000:.0f} ms on {counts[0]:,}"
        results.append(Result(f"{work} on {counts[1]:,} documents", measured, many / few, at_most=3))
    return [*results, Result("those three, peak memory", "in one process", memory, " MB", at_most=300)]


def vector(text: int) -> Any:
    """The first row has none."""
    return np.random.default_rng(text).random(DIMENSIONS, np.float32) if text else None


def _read_vectors(tv: TableVault, count: int) -> None:
    batches = (batch["answer"] for batch in tv.iter_batches("out"))
    expect("numbers", sum(len(each.flatten()) for each in batches), (count - 1) * DIMENSIONS)


def _export(tv: TableVault, path: Path, count: int) -> None:
    tv.export("out", path)
    expect("exported rows", pq.read_metadata(path).num_rows, count)


def vectors(folder: Path, scale: float) -> list[Result]:
    count, exported = scaled(200_000, scale), folder / "vectors.parquet"
    workload.open_vault(folder / "vault").ingest("docs", pd.DataFrame({"id": range(count)}), primary_key="id")
    steps = {
        "build": (folder / "vault", _build, vector, count, "id"),
        "read in batches": (folder / "vault", _read_vectors, count),
        "export": (folder / "vault", _export, exported, count),
        "ingest from Parquet": (folder / "other", _ingest, exported, "id"),
    }
    measured = {work: in_fresh_process(_step, *step) for work, step in steps.items()}
    title = f"{count:,} vectors of {DIMENSIONS} floats, one null"
    return [
        Result(f"{title}: {work}, peak memory", f"in {seconds:.0f} s", memory, " MB", at_most=1000)
        for work, (seconds, memory) in measured.items()
    ]


def _short_rows(path: Path, count: int) -> None:
    ids = np.random.default_rng(0).permutation(count)
    with pq.ParquetWriter(path, pa.schema({"id": pa.int64(), "text": pa.string()})) as file:
        for part in np.array_split(ids, count // 500_000 + 1):
            file.write_table(
                pa.table({"id": part, "text": [f"the text of row {each}" for each in part.tolist()]})
            )


def _all_three(tv: TableVault, source: Path, count: int) -> None:
    _ingest(tv, source, "id")
    _build(tv, length, count)
    _export(tv, source.with_name(f"out-{source.name}"), count)


def many_rows(folder: Path, scale: float) -> list[Result]:
    counts, measured = [count := scaled(1_000_000, scale), 10 * count], []
    for count in counts:
        _short_rows(source := folder / f"{count}.parquet", count)
        measured.append(in_fresh_process(_step, folder / str(count), _all_three, source, count))
    (fewer, _), (more, memory) = measured
    work = f"{counts[1]:,} short rows: ingest from Parquet, build and export"
    return [
        Result(f"{work}, peak memory", "in one process", memory, " MB", at_most=1500),
        Result(
            f"time, from {counts[0]:,} rows", f"{fewer:.1f} s, then {more:.1f} s", more / fewer, at_most=12
        ),
    ]


def many_columns(folder: Path, scale: float) -> list[Result]:
    tv = workload.open_vault(folder / "vault")

    def seconds(count: int) -> float:
        cells = pd.DataFrame({"id": [1], **{f"c{each}": ["x"] for each in range(count)}})
        tv.ingest(source := f"docs{count}", cells, primary_key="id")
        columns = {f"x{each}": call(length, text=f"<<{source}.c{each}[self.key]>>") for each in range(count)}
        with timed() as span:
            tv.build(f"out{count}", rows=source, columns=columns)
        expect("cells", tv.get_dataframe(f"out{count}").iloc[0].tolist(), [1] * (count + 1))
        return span.cpu

    seconds(2)
    fewer, more = seconds(count := scaled(50, scale, 3)), seconds(10 * count)
    measured = f"{fewer:.2f} CPU seconds, then {more:.2f}"
    return [Result(f"build {10 * count} columns against {count}", measured, more / fewer, at_most=12)]
