"""A million rows: reuse, each kind of reference, and plain writing and reading."""

from collections.abc import Callable
from pathlib import Path
from statistics import median

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import workload
from measure import Result, expect, in_fresh_process, peak_memory, scaled, timed

ROWS = 1_000_000
WINDOW = 5
MB = 1_000_000


def reuse(folder: Path, scale: float) -> list[Result]:
    docs = workload.documents(scaled(ROWS, scale))
    workload.warm_up(folder)
    tv = workload.new_vault(folder / "vault", docs)
    workload.draft(tv, "counts", answer=workload.column("count"))
    first = workload.execute(tv, "counts", len(docs)).seconds
    again = workload.execute(tv, "counts", 0).seconds
    workload.check(tv, "counts", workload.answers(docs))

    is_edited = docs.index % 100 == 0
    edits = int(is_edited.sum())
    docs.loc[is_edited, "text"] = workload.documents(edits, seed=1)["text"].to_numpy()
    workload.write(tv, "docs", docs)
    edited = workload.execute(tv, "counts", edits).seconds
    workload.check(tv, "counts", workload.answers(docs))

    def share(work: str, calls: int, seconds: float, target: float) -> Result:
        measured = f"{calls:,} calls; {seconds:.2f} s against {first:.2f} s at first"
        return Result(f"{len(docs):,} rows, {work}", measured, 100 * seconds / first, "%", at_most=target)

    return [share("nothing changed", 0, again, 10), share("1% edited", edits, edited, 15)]


def key(folder: Path, scale: float) -> list[Result]:
    return _growth(folder, scale, "count", workload.KEYED, lambda docs, counts: counts)


def position(folder: Path, scale: float) -> list[Result]:
    return _growth(folder, scale, "count", "<<docs.text[self.index]>>", lambda docs, counts: counts)


def window(folder: Path, scale: float) -> list[Result]:
    def wanted(docs: pd.DataFrame, counts: pd.Series) -> pd.Series:
        return counts.rolling(WINDOW, min_periods=1).sum().shift(fill_value=0).astype(int)

    return _growth(
        folder, scale, "count_all", f"<<docs.text[index::self.index-{WINDOW}:self.index]>>", wanted
    )


def selection(folder: Path, scale: float) -> list[Result]:
    def wanted(docs: pd.DataFrame, counts: pd.Series) -> pd.Series:
        return counts.groupby(docs["group"]).transform("sum")

    reference = "<<docs.text[group::<<self.group[index]>>]>>"
    return _growth(folder, scale, "count_all", reference, wanted, ("id", "group"))


def series(folder: Path, scale: float) -> list[Result]:
    """What it costs to hand each row a Series, and not one cell."""
    docs = workload.documents(scaled(ROWS // 10, scale))
    workload.warm_up(folder)
    tv = workload.new_vault(folder / "vault", docs)
    columns = {
        "lookup": workload.column("count"),
        "window": workload.column("count_all", f"<<docs.text[index::self.index-{WINDOW}:self.index]>>"),
        "selection": workload.column("count_all", "<<docs.text[group::<<self.group[index]>>]>>"),
    }

    def cpu(name: str, turn: int) -> float:
        workload.draft(tv, f"{name}{turn}", ("id", "group"), answer=columns[name])
        return workload.execute(tv, f"{name}{turn}", len(docs)).cpu

    lookup, *others = map(median, zip(*([cpu(name, n) for name in columns] for n in range(3)), strict=True))
    return [
        Result(
            f"a {name}, against a lookup",
            f"{each:.2f} s against {lookup:.2f} s of CPU",
            each / lookup,
            at_most=3,
        )
        for name, each in zip(list(columns)[1:], others, strict=True)
    ]


def _growth(
    folder: Path,
    scale: float,
    function: str,
    reference: str,
    wanted: Callable[[pd.DataFrame, pd.Series], pd.Series],
    index: tuple[str, ...] = ("id",),
) -> list[Result]:
    """How time grows with ten times the rows, and the memory that the larger run takes."""
    count, seconds = scaled(ROWS // 10, scale), []
    for rows in (count, 10 * count):
        docs, place = workload.documents(rows), folder / str(rows)
        tv = workload.new_vault(place / "vault", docs)
        workload.draft(tv, "counts", index, answer=workload.column(function, reference))
        taken, peak = in_fresh_process(_execute, place, rows)
        workload.check(tv, "counts", wanted(docs, pd.Series(workload.answers(docs))).tolist())
        seconds.append(taken)
    size = pa.Table.from_pandas(docs[[*index, "text"]]).nbytes
    return [
        Result(
            f"time, from {count:,} to {rows:,} rows",
            f"{seconds[0]:.2f} s, then {seconds[1]:.2f} s",
            seconds[1] / seconds[0],
            at_most=12,
        ),
        Result(
            f"peak memory at {rows:,} rows",
            f"the columns used take {size / MB:,.0f} MB in Arrow",
            peak / MB,
            " MB",
            at_most=round(300 + 4 * size / MB),
        ),
    ]


def _execute(folder: Path, rows: int) -> tuple[float, int]:
    workload.warm_up(folder)
    return workload.execute(workload.open_vault(folder / "vault"), "counts", rows).seconds, peak_memory()


def parquet(folder: Path, scale: float) -> list[Result]:
    docs = workload.documents(scaled(ROWS, scale))
    workload.warm_up(folder)
    rounds = [_write_and_read(folder / str(number), docs) for number in range(3)]
    write, plain_write, read, plain_read = map(median, zip(*rounds, strict=True))
    return [
        Result(
            f"{work} {len(docs):,} rows, against plain PyArrow",
            f"{ours:.2f} s against {plain:.2f} s",
            ours / plain,
            at_most=2,
        )
        for work, ours, plain in (("write", write, plain_write), ("read", read, plain_read))
    ]


def _write_and_read(folder: Path, docs: pd.DataFrame) -> tuple[float, float, float, float]:
    tv = workload.open_vault(folder / "vault")
    tv.create_table("docs")
    tv.create_instance("docs", external=True)
    with timed() as write:
        tv.write_instance(docs, "docs", primary_key="id")
    with timed() as read:
        ours = tv.get_dataframe("docs")
    with timed() as plain_write:
        pq.write_table(pa.Table.from_pandas(docs), folder / "plain.parquet")
    with timed() as plain_read:
        plain = pq.read_table(folder / "plain.parquet").to_pandas()
    for found in (ours, plain):
        expect("columns", list(found), list(docs))
        pd.testing.assert_frame_equal(found.astype(docs.dtypes), docs)
    return write.seconds, plain_write.seconds, read.seconds, plain_read.seconds
