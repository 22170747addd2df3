import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    packed = set(zipfile.ZipFile(next(tmp_path.glob("tablevault_engine-*.whl"))).namelist())
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert {path.relative_to(ROOT / "src").as_posix() for path in files} <= packed
    assert "tablevault/py.typed" in packed


@pytest.mark.parametrize(
    ("extra", "missing", "arguments"),
    [
        ("ui", "starlette", ["ui", "--no-open"]),
        ("mcp", "mcp", ["mcp"]),
        ("ray", "ray", ["refresh", "--executor", "ray"]),
        ("local", "onnxruntime", ["demo", "--vault", "demo"]),
        ("ocr", "rapidocr", ["ingest", "docs", ".", "--ocr"]),
    ],
)
def test_without_an_extra_its_feature_says_what_to_install(tv, tmp_path, extra, missing, arguments):
    program = f"import sys; sys.modules[{missing!r}] = None; from tablevault.cli.main import main; main()"
    command = [
        sys.executable,
        "-c",
        program,
        *(arguments if extra == "local" else ["--vault", tv.path, *arguments]),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (
        done.returncode == 1 and f'pip install ".[{extra}]"' in done.stderr and "Traceback" not in done.stderr
    )
