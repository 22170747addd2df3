"""Measure TableVault against its targets: python benchmarks/run.py [NAME ...] [--scale 0.05]"""

import argparse
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from measure import Result, in_fresh_process

CASES = {
    "llm": "model_calls",
    "steps": "steps",
    "rows": "throughput",
    "waiting": "concurrency",
    "processes": "concurrency",
    "reuse": "scale",
    "key": "scale",
    "position": "scale",
    "window": "scale",
    "selection": "scale",
    "series": "scale",
    "parquet": "scale",
    "history": "upkeep",
    "start": "upkeep",
    "idle": "upkeep",
    "space": "upkeep",
    "folder": "upkeep",
    "correction": "large",
    "long_documents": "large",
    "vectors": "large",
    "many_rows": "large",
    "many_columns": "large",
    "daily": "growing",
    "append": "growing",
    "many_files": "growing",
    "forget": "upkeep",
    "remote": "sharing",
    "pulls": "sharing",
    "join": "queries",
    "group": "queries",
    "similar": "matching",
    "documents": "documents",
    "quotes": "quotes",
    "cascade": "cascades",
    "cascade_limits": "cascades",
    "cascade_appends": "cascades",
    "cascade_bound": "cascades",
}
"""Each case is the function of that name, in that module of `cases`."""


def run_case(name: str, folder: Path, scale: float) -> list[Result]:
    case: Callable[[Path, float], list[Result]] = getattr(import_module(f"cases.{CASES[name]}"), name)
    return case(folder, scale)


def hardware() -> str:
    processor, facts = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    for line in facts.read_text().splitlines() if facts.exists() else ():
        if line.startswith("model name"):
            processor = line.partition(":")[2].strip()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return f"{processor}, {cores} cores, {memory:.0f} GiB, {platform.system()} {platform.release()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument(
        "--scale", type=float, default=1.0, help="multiplies each size; the targets are for 1"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f'there is no case "{unknown[0]}"; choose from {", ".join(CASES)}')
    if options.scale <= 0:
        parser.error("--scale must be above 0")

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # a worker's start would include compiling its imports
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("tablevault-engine", "pyarrow", "pandas", "openai")
    )
    print(f"Python {platform.python_version()}, {packages}. {hardware()}. Scale {options.scale:g}.\n")
    print("| case | work | measured | result | target | met |\n" + "| --- " * 6 + "|", flush=True)
    start, broken = time.perf_counter(), 0
    for name in options.names or CASES:
        with tempfile.TemporaryDirectory(prefix="tv-bench-") as folder:
            try:
                lines = [
                    each.cells() for each in in_fresh_process(run_case, name, Path(folder), options.scale)
                ]
            except Exception as error:
                traceback.print_exc()
                broken += 1
                lines = [("", f"failed with {type(error).__name__}", "", "", "**no**")]
        for cells in lines:
            print(f"| {' | '.join([name, *cells])} |", flush=True)
    print(f"\nThe run took {time.perf_counter() - start:.0f} s.")
    return 1 if broken else 0  # a missed target is a finding; a wrong answer is a failure


if __name__ == "__main__":
    sys.exit(main())
