"""Make calls away from the driver, and carry their outcomes back.

Arguments and outcomes are pickled on their way between the driver and its own workers. Nothing
pickled is stored, and results travel as the tagged JSON that is recorded.
"""

import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from tablevault.builders.attempt import Fault, Outcome, attempt, fault_of
from tablevault.builders.context import CURRENT, CallContext
from tablevault.builders.loop import Loop
from tablevault.builders.registry import builder_type
from tablevault.builders.spec import Setup
from tablevault.engine.executors.base import Assignment
from tablevault.values.plain import UnstorableError, plain
from tablevault.values.records import Record

POLL = 0.025
"""How soon a waiting driver notices that the operation is halting, in seconds."""


class Worker:
    """Makes one builder's calls, one at a time. Its modules are loaded once."""

    def __init__(
        self, assignment: Assignment, vault: str | None, is_halting: Callable[[], bool], log: Any = None
    ) -> None:
        self._assignment = assignment
        self._setup = Setup(assignment.modules, assignment.working_directory)
        self._context = CallContext(vault, assignment.operation, is_halting, setup=self._setup, log=log)

    def load(self) -> str | None:
        """Gives the reason, if the function cannot be loaded here."""
        fields, loop = self._assignment.fields, Loop()
        self._setup.cleanup.callback(loop.close)
        try:
            spec = builder_type(fields["builder_type"]).model_validate(fields)
            # Ray's machines have other files and variables than the one that would check them.
            with self._setup.watched(self._context.vault) if self._context.vault else nullcontext():
                self._function = loop.blocking(spec.make_call(self._setup))
            self._context.outside = self._setup.outside
        except Exception as error:
            return fault_of(error).message
        return None

    def call(self, arguments: bytes, batch: int | None, folder: str) -> bytes:
        """Takes what `pack` gave, and gives what `unpack_outcome` takes."""
        self._context.folder = folder
        token = CURRENT.set(self._context)
        try:
            outcome = attempt(self._function, pickle.loads(arguments), batch, self._context)
        finally:
            CURRENT.reset(token)
            for stream in (sys.stdout, sys.stderr):  # a worker may be killed before it flushes
                with suppress(OSError, ValueError, AttributeError):
                    stream.flush()
        return pack_outcome(outcome)

    def close(self) -> None:
        self._setup.cleanup.close()


def pack(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def pack_outcome(outcome: Outcome | None) -> bytes:
    causes = []
    for fault in _faults(outcome):
        causes.append(None if fault.cause is None else _Cause.of(fault.cause))
        fault.cause = fault.raised = None
    if outcome and outcome.report:
        outcome.report.detail = {name: _portable(item) for name, item in outcome.report.detail.items()}
    return pack((outcome, causes))


def unpack_outcome(data: bytes) -> Outcome | None:
    sent: tuple[Outcome | None, list[_Cause | None]] = pickle.loads(data)
    outcome, causes = sent
    for fault, cause in zip(_faults(outcome), causes, strict=True):
        fault.cause = cause.rebuilt() if cause else None
    return outcome


def _faults(outcome: Outcome | None) -> list[Fault]:
    """Each fault once, though the rows of a batch share theirs."""
    found = [outcome.fault, *outcome.results] if outcome else []
    return list({id(each): each for each in found if isinstance(each, Fault)}.values())


def _portable(value: Any) -> Any:
    try:
        return plain(value)
    except UnstorableError:
        return repr(value)


class _Cause(Record, frozen=True):
    """A function's exception. Many do not survive pickling, such as those that a vault module defines."""

    pickled: bytes
    name: str
    base: type[BaseException]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "_Cause":
        pickled, message = b"", ""
        with suppress(Exception):
            message = str(error)
            pickled = pack(error)
        kinds = (kind for kind in type(error).__mro__ if issubclass(kind, BaseException))
        built_in = (kind for kind in kinds if kind.__module__ == "builtins")
        # The two that are passed over take more than a message.
        base = next(kind for kind in built_in if not issubclass(kind, BaseExceptionGroup | UnicodeError))
        return cls(pickled, type(error).__name__, base, message)

    def rebuilt(self) -> BaseException:
        """The exception itself, or else one with its name, message and built-in base class."""
        with suppress(Exception):
            error = pickle.loads(self.pickled)
            if isinstance(error, BaseException) and str(error) == self.message:
                return error
        members = {"__module__": "builtins", "__str__": BaseException.__str__}
        kind: type[BaseException] = type(self.name, (self.base,), members)
        return kind(self.message)


class RayWorker:
    """A worker on a Ray node. It shares no disk with the driver, so files come and go as bytes.

    `root` is a folder of the same name on every machine, for the files of one builder's calls.
    """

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
        for name, content in given.items():
            if not (path := Path(name)).exists():
                # The workers of one node share these files, so each appears whole or not at all.
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                    file.write(content)
                os.chmod(file.name, 0o444)
                os.replace(file.name, path)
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


def _files_in(folder: Path) -> dict[str, bytes]:
    """A link to a file outside the folder is no artifact, and stays behind."""
    real = folder.resolve()
    inside = (path for path in folder.rglob("*") if path.is_file() and path.resolve().is_relative_to(real))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in inside}
