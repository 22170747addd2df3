"""Time the review page's answers over HTTP, on a table of 1,000,000 rows."""

import os
import tempfile
import threading
import time
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pandas as pd

from tablevault import TableVault
from tablevault.web.serve import ReviewServer

ROWS = 1_000_000
REQUESTS = {
    "first view, with distributions": ("", None),
    "last page": ("?page=20000", None),
    "search all columns": ("?q=item+99991", None),
    "two filters": ("?is.label=bad&min.score=1", None),
    "sort by number": ("?sort=score", None),
    "sort by text": ("?sort=text&order=desc", None),
    "middle page of that sort": ("?sort=text&order=desc&page=10000", None),
    "explain a cell": ("/cell?row=999999&column=label", None),
    "correct a cell": ("/correct", b"row=5&column=label&value=other"),
    "first 10 rows of the sample": ("/queue?column=label", None),
    "next 10 rows of it": ("/queue?column=label&start=10", None),
    "its accuracy": ("/progress?column=label", None),
}


def reviews() -> pd.DataFrame:
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(ROWS),
            "text": [
                f"Review number {row} says that the item {row * 7919 % ROWS} was much as it was described"
                for row in range(ROWS)
            ],
            "label": random.choice(["good", "bad", "mixed"], ROWS),
            "score": random.normal(size=ROWS),
            "words": random.integers(1, 5000, ROWS),
        }
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tv = TableVault(folder, "benchmark", progress=False)
        tv.ingest("reviews", reviews(), primary_key="id")
        server, client = ReviewServer(tv), build_opener(ProxyHandler({}))
        threading.Thread(target=server.run, daemon=True).start()
        client.open(server.url).read()
        for name, (path, form) in REQUESTS.items():
            wall, cpu = time.perf_counter(), time.process_time()
            client.open(f"{server.url}tables/reviews{path}", form).read()
            print(f"{name:32}{time.perf_counter() - wall:5.2f} s, CPU {time.process_time() - cpu:.2f} s")
        server.stop()
    if hasattr(os, "getloadavg"):
        print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
