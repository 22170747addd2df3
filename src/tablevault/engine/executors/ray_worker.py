"""A worker on a Ray node. It shares no disk with the driver, so files come and go as bytes."""

import os
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

from tablevault.engine.executors.base import Assignment
from tablevault.engine.executors.worker import Worker


class RayWorker:
    """`root` is a folder of the same name on every machine, for the files of one builder's calls."""

    def __init__(self, assignment: Assignment, root: str, path: list[str]) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self._root = root
        self._halting = threading.Event()
        self._worker = Worker(assignment, None, self._halting.is_set)
        threading.Thread(target=self._end_with_node, args=(os.getppid(),), daemon=True).start()

    def _end_with_node(self, parent: int) -> None:
        """A local cluster dies with its driver, but Ray would let the call in flight run on."""
        while os.getppid() == parent:
            time.sleep(0.1)
        shutil.rmtree(self._root, ignore_errors=True)
        os._exit(1)

    def load(self) -> tuple[str, str | None]:
        """This node's id, and the reason if the function cannot be loaded here."""
        import ray

        return ray.get_runtime_context().get_node_id(), self._worker.load()

    def call(
        self, arguments: bytes, batch: int | None, folder: str, given: dict[str, bytes]
    ) -> tuple[bytes, dict[str, bytes]]:
        """The outcome, and the files that the call left in `folder`."""
        if given or folder:
            os.makedirs(self._root, 0o700, exist_ok=True)
        for path, content in given.items():
            _place(Path(path), content)
        if not folder:
            return self._worker.call(arguments, batch, folder), {}
        shutil.rmtree(folder, ignore_errors=True)  # a lost worker may have begun this call
        os.makedirs(folder, exist_ok=True)
        try:
            return self._worker.call(arguments, batch, folder), _files_in(Path(folder))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def halt(self) -> None:
        self._halting.set()

    def close(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        self._worker.close()


def _place(path: Path, content: bytes) -> None:
    """The workers of one node share these files, so each appears whole or not at all."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        os.chmod(file.name, 0o444)
        os.replace(file.name, path)


def _files_in(folder: Path) -> dict[str, bytes]:
    """A link to a file outside the folder is no artifact, and stays behind."""
    real = folder.resolve()
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.resolve().is_relative_to(real)
    }
