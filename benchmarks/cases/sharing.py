"""What a push and a pull cost, against a real S3 server on loopback."""

import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import workload
from measure import Result, expect, scaled, timed

from tablevault.store.places.bucket import local_copy

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from object_store import Bucket, Proxy, running_minio


def _through(proxy: Proxy, action: Callable[[], object]) -> tuple[int, int]:
    """The requests and the bytes, as the proxy counts them."""
    requests, moved = len(proxy.requests), sum(proxy.sizes)
    action()
    return len(proxy.requests) - requests, sum(proxy.sizes) - moved


def _fail(reason: str) -> None:
    raise RuntimeError(reason)


def remote(folder: Path, scale: float) -> list[Result]:
    with running_minio(folder / "minio", _fail) as port, pytest.MonkeyPatch.context() as patch:
        with Bucket(port, "rows", patch) as bucket:
            results = _rows(folder, bucket, scaled(1_000_000, scale))
        with Bucket(port, "files", patch) as bucket:
            return results + _artifacts(folder, bucket, scaled(20_000, scale))


def _rows(folder: Path, bucket: Bucket, count: int) -> list[Result]:
    tv = workload.new_vault(folder / "rows", workload.documents(count))
    workload.draft(tv, "counts", answer=workload.column("count"))
    workload.execute(tv, "counts", count)
    for number in range(20):
        tv.create_code_module("notes", text=f"X = {number}")
        tv.push(bucket.url)
    clone = workload.open_vault(folder / "clone")
    with timed() as cloning:
        clone.pull(bucket.url)
    with timed() as download, local_copy(f"{bucket.url}/") as copy:
        size = sum(each.stat().st_size for each in copy.rglob("*") if each.is_file())
    measured = f"{cloning.seconds:.1f} s against {download.seconds:.1f} s for {size / 1e6:.0f} MB"
    results = [
        Result(f"clone {count:,} rows, against a download", measured, cloning.seconds / download.seconds)
    ]
    proxy, both = bucket.proxy(), {"push": tv.push, "pull": clone.pull}
    for name, action in both.items():
        results.append(
            Result(
                f"a {name} with nothing new", "after 20 pushes", _through(proxy, action)[0], " requests", 5
            )
        )
    tv.ingest("docs", pd.DataFrame({"id": [count], "group": [0], "text": ["a new row"]}), mode="append")
    tv.refresh()
    for name, action in both.items():
        requests, moved = _through(proxy, action)
        results.append(
            Result(
                f"a {name} of one row appended to {count:,}", f"{requests} requests", moved / 1e3, " kB", 1000
            )
        )
    expect("the last cell", clone.get_dataframe("counts", rows=[count])["answer"].tolist(), [1])
    return results


def _artifacts(folder: Path, bucket: Bucket, count: int) -> list[Result]:
    (files := folder / "files").mkdir()
    for number in range(count):
        (files / f"{number}.txt").write_text(f"document {number}")
    tv, clone = (workload.open_vault(folder / name) for name in ("documents", "their-clone"))
    tv.ingest("docs", files)
    proxy, results = bucket.proxy(), []
    for name, vault in (("push", tv), ("pull", clone)):
        requests, moved = _through(proxy, partial(getattr(vault, name), bucket.url))
        results.append(
            Result(
                f"a {name} of {count:,} small artifacts", f"{moved / 1e6:.1f} MB", requests, " requests", 499
            )
        )
    expect("problems in the clone", clone.verify(), [])
    return results


def pulls(folder: Path, scale: float) -> list[Result]:
    """A pull of one row from a folder, early and late in a remote's history."""

    def costs(place: Path, earlier: int) -> Iterator[float]:
        tv, clone = (
            workload.new_vault(place / "vault", workload.documents(100)),
            workload.open_vault(place / "clone"),
        )
        for number in itertools.count(1):
            tv.ingest("docs", pd.DataFrame({"id": [-number], "group": [0], "text": ["a row"]}), mode="append")
            tv.push(place / "remote")
            if number >= earlier:
                with timed() as span:
                    clone.pull(place / "remote")
                expect("the last key", clone.get_dataframe("docs")["id"].iloc[-1], -number)
                yield span.cpu

    few, many = scaled(50, scale, 5), scaled(500, scale, 20)
    # In turns, so that a drift in the machine's speed falls on both alike. The first pull takes everything.
    pairs = zip(costs(folder / "early", few), costs(folder / "late", many), strict=True)
    early, late = map(statistics.median, zip(*itertools.islice(pairs, 1, 16), strict=True))
    measured = f"{late * 1e3:.0f} ms against {early * 1e3:.0f} ms of CPU"
    return [
        Result(f"a pull of one row after {many} pushes, against {few}", measured, late / early, at_most=1.3)
    ]
