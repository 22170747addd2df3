"""What it costs to add rows: day after day, to a long table, and from a folder that is too large to hold."""

from pathlib import Path

import workload
from measure import Result, expect, in_fresh_process, peak_memory, scaled, timed

from tablevault import TableVault, call

DAY_BYTES = 20_000


def _disk(tv: TableVault) -> int:
    """Each file counts once, however many links it has."""
    files = (path.stat() for path in tv.path.rglob("*") if path.is_file())
    return sum({each.st_ino: each.st_size for each in files}.values())


def _build(tv: TableVault) -> None:
    tv.create_code_module("work", text=workload.MODULE)
    tv.build("counts", rows="docs", columns={"answer": call("work.count", text=workload.KEYED)})


def daily(folder: Path, scale: float) -> list[Result]:
    days, each_day, results = scaled(365, scale, 5), DAY_BYTES // workload.LENGTH, []
    docs = workload.documents(days * each_day)
    for mode in ("append", "replace"):
        tv = workload.open_vault(folder / mode)
        with timed() as span:
            for day in range(days):
                file = folder / (f"{day:03}.csv" if mode == "append" else "all.csv")
                docs[day * each_day if mode == "append" else 0 : (day + 1) * each_day].to_csv(
                    file, index=False
                )
                tv.ingest("docs", file, primary_key="id", mode=mode)
                if day:
                    expect("tables refreshed", len(tv.refresh()), 1)
                else:
                    _build(tv)
        workload.check(tv, "counts", workload.answers(docs))
        how = "by append" if mode == "append" else "of the whole table"
        work = f"{days} daily ingests {how} and refreshes, to {days * DAY_BYTES / 1e6:.1f} MB of text"
        results.append(Result(work, f"{span.seconds / days:.2f} s a day", _disk(tv) / 1e6, " MB", at_most=40))
    return results


def append(folder: Path, scale: float) -> list[Result]:
    count = scaled(1_000_000, scale)
    docs, tv = workload.documents(count + 1), workload.open_vault(folder / "vault")
    workload.warm_up(folder)
    tv.ingest("docs", docs[:count], primary_key="id")
    with timed() as first:
        _build(tv)
    before = _disk(tv)
    with timed() as adding:
        tv.ingest("docs", docs[count:], mode="append")
    with timed() as refresh:
        tv.refresh()
    workload.check(tv, "counts", workload.answers(docs))
    work, both = f"append one row to {count:,}", adding.seconds + refresh.seconds
    measured = f"{both:.2f} s against {first.seconds:.2f} s to build"
    return [
        Result(work, f"{adding.cpu:.2f} s of CPU", adding.seconds, " s", at_most=0.2),
        Result(f"{work}, and refresh: new space", "", (_disk(tv) - before) / 1e6, " MB", at_most=1),
        Result(f"{work}, and refresh: time", measured, 100 * both / first.seconds, "%", at_most=5),
    ]


def _ingest(vault: Path, source: Path, key: str, rows: int) -> tuple[float, float]:
    tv = workload.open_vault(vault)
    with timed() as span:
        tv.ingest("docs", source, primary_key=key)
    peak = peak_memory() / 1e6
    expect("rows", tv.status()["rows"].tolist(), [rows])
    return span.seconds, peak


def _peak(folder: Path, source: Path, key: str, rows: int, what: str, most: int) -> Result:
    seconds, peak = in_fresh_process(_ingest, folder / f"vault-{source.stem}", source, key, rows)
    return Result(f"ingest {rows:,} {what}: peak memory", f"{seconds:.1f} s", peak, " MB", at_most=most)


def many_files(folder: Path, scale: float) -> list[Result]:
    count, text = scaled(100_000, scale), "".join(workload.documents(15_000 // workload.LENGTH)["text"])
    (source := folder / "files").mkdir()
    for number in range(count):
        (source / f"{number:06}.txt").write_text(f"{number} {text}")
    first = _peak(folder, source, "file_name", count, "files of 15 kB", 700)
    (source / "000050a.txt").write_text("one more")
    return [first, _peak(folder, source, "file_name", count + 1, "files, of which one is new", 700)]
