"""Install each peer apart from this project, and run the row workload on it."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tablevault-benchmarks"


@dataclass(frozen=True)
class Peer:
    name: str
    title: str
    requirement: str
    rows: int
    has_loopback: bool = False
    """Its script starts a server, and switches loopback on if it is given `--confined`."""


PEERS = [
    Peer("pixeltable", "Pixeltable", "pixeltable", 100_000),
    Peer("datachain", "DataChain", "datachain", 100_000),
    Peer("tablevault", "the papers' tablevault", "tablevault==0.1.1", 1_000),
]


def _interpreter(peer: Peer) -> Path:
    """Installs the peer on first use. Delete its folder in `CACHE` to get a newer release."""
    home = CACHE / peer.name
    python, ready = home / "bin" / "python", home / "ready"
    if not ready.exists():
        if not shutil.which("uv"):
            raise RuntimeError("the peers are installed with uv, which is not on the PATH")
        print(f"Installing {peer.requirement} into {home}", file=sys.stderr)
        subprocess.run(["uv", "venv", "-q", "--allow-existing", "--python", sys.executable, home], check=True)
        subprocess.run(
            ["uv", "pip", "install", "-q", "--python", python, peer.requirement, "psutil"], check=True
        )
        ready.touch()
    return python


def _confinement(peer: Peer) -> list[str]:
    """Where the system allows it, a peer has no network, and is not root, which Postgres refuses."""
    user = "--map-current-user" if os.getuid() else "--map-user=nobody"
    command = ["unshare", "--map-root-user" if peer.has_loopback else user, "--net"]
    works = (
        shutil.which("unshare") and subprocess.run([*command, "true"], capture_output=True).returncode == 0
    )
    return command if works else []


def run_peer(peer: Peer, folder: Path, docs: pd.DataFrame) -> tuple[str, float, dict[int, int]]:
    """The peer's version, the CPU seconds that it took, and its answers by id."""
    folder.mkdir()
    (folder / "docs.json").write_text(json.dumps(docs.to_dict("list")))
    run_script(peer, folder, "trial.py", peer.name)
    version, cpu, answers = json.loads((folder / "result.json").read_text())
    return version, cpu, dict(answers)


def run_script(peer: Peer, folder: Path, script: str, *arguments: str) -> None:
    """Run a script of this package in the peer's environment, with `folder` as its working directory."""
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),  # keeps the user's own settings, keys and data out of it
        "LANG": "C.UTF-8",
        "PIXELTABLE_HOME": str(folder / "home"),
        "DO_NOT_TRACK": "1",
        "DATACHAIN_NO_ANALYTICS": "1",
        "OTEL_SDK_DISABLED": "true",
    }
    confinement = _confinement(peer)
    command = [*confinement, _interpreter(peer), Path(__file__).with_name(script), *arguments]
    command += ["--confined"] if confinement and peer.has_loopback else []
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{peer.title} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
