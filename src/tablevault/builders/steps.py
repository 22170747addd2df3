"""Steps: calls that a function makes inside its own call, each recorded and replayed by itself.

A step's key has the row, what the step does, and its number among equal steps. It has nothing of the code
around it, so a crash, a retry or an edit replays the steps that had finished.
"""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast

from tablevault.builders.attempt import Fault, Outcome, attempt, attempt_async
from tablevault.builders.context import CURRENT, CallContext, CallError, Halted, Report, current_call
from tablevault.builders.python.fingerprint import fingerprint
from tablevault.builders.python.own_packages import find_own_packages
from tablevault.builders.spec import Estimate, Setup
from tablevault.errors import ArgumentError, BuilderError, ExecutionError
from tablevault.store.records import RecordedRead
from tablevault.values import hashing, tagged
from tablevault.values.convert import is_table, to_frame
from tablevault.values.plain import UnstorableError, plain

T = TypeVar("T")
P = ParamSpec("P")

Origin = tuple[str, int]
"""A segment, and a call's number in it."""
_AsyncWork = Callable[[], Awaitable[Any]]
NOT_ON_RAY = 'ask and step cannot be recorded on Ray; use executor="processes", or none'
_POLL = 0.005
_LOCK = threading.Lock()


class Recorded(NamedTuple):
    origin: Origin
    value: bytes
    reads: list[RecordedRead]


class StepLog(Protocol):
    """Where the running call's steps are recorded. All that passes can go between processes."""

    def find(self, key: str) -> Recorded | None: ...

    def start(self, key: str, estimate: Estimate | None) -> bool:
        """False while the calls in flight leave no room under the cap. Raises `Halted` at the cap."""

    def finish(self, key: str, outcome: Outcome | None) -> Origin:
        """With no `outcome`, the step was given up, and nothing is recorded."""

    def is_capped(self) -> bool: ...

    def refuse(self, message: str, *, for_cost: bool = False) -> None:
        """End the run, whatever the function or a library does with the exception. Raises `Halted`."""


class PendingStep:
    """One step of the running call."""

    def __init__(self, what: Any, label: Any = None) -> None:
        """The steps within it are told apart by `label`, which must outlast an edit of its code."""
        self._parent = parent = current_call("step")
        if parent.log is None:
            raise CallError(NOT_ON_RAY, "fail_run")
        digest, number = hashing.digest([parent.path, what]), 0
        with _LOCK:
            self._report = report = parent.report
            while (digest, number) in report.taken:
                number += 1
            self._place = (digest, number)
            report.taken.add(self._place)
        self._key, self._label = f"{digest}{number}", label
        self.log: StepLog = parent.log
        self.found = self.log.find(self._key)
        if self.found:
            self._add(self.found.origin, self.found.reads)

    def _add(self, origin: Origin, reads: Sequence[RecordedRead]) -> None:
        self._report.steps.append(origin)
        self._report.reads += reads

    def run(
        self, work: Callable[[], Any], detail: Mapping[str, Any] = {}, estimate: Estimate | None = None
    ) -> Any:
        """Do the work here, unless it is on record. With an `estimate`, the cap keeps room for it."""
        if self.found:
            return tagged.decode(self.found.value)
        while not self.log.start(self._key, estimate):
            time.sleep(_POLL)
        with self._running(detail) as context:
            return self._finish(attempt(lambda **_: work(), dict(context.arguments), None, context))

    async def run_async(
        self, work: _AsyncWork, detail: Mapping[str, Any] = {}, estimate: Estimate | None = None
    ) -> Any:
        """As `run`, for work that is awaited."""
        if self.found:
            return tagged.decode(self.found.value)
        while not self.log.start(self._key, estimate):
            await asyncio.sleep(_POLL)
        with self._running(detail) as context:
            outcome = await attempt_async(lambda **_: work(), dict(context.arguments), None, context)
            return self._finish(outcome)

    def hold(self) -> Callable[[], None]:
        """The call does not end until the function that this gives is called."""
        token = object()
        self._report.running.add(token)
        return partial(self._report.running.discard, token)

    @contextmanager
    def _running(self, detail: Mapping[str, Any]) -> Iterator[CallContext]:
        """The step has a context of its own, so that what it reports is not its parent's."""
        parent, context = self._parent, CallContext(**vars(self._parent))
        context.pending, context.arguments = Report(detail=dict(detail)), detail.get("arguments", {})
        if self._label is None:
            context.outside = None
        else:
            context.path = hashing.digest([parent.path, self._label, self._place[1]])
        token, release = CURRENT.set(context), self.hold()
        try:
            yield context
        finally:
            CURRENT.reset(token)
            release()

    def _finish(self, outcome: Outcome | None) -> Any:
        if outcome is None:
            self.log.finish(self._key, None)
            raise Halted
        (result,), report = outcome.results, outcome.report or Report()
        raised = result.raised if isinstance(result, Fault) else None
        self._report.wrote |= report.wrote
        self._add(self.log.finish(self._key, outcome), report.reads)
        if isinstance(result, bytes):
            return tagged.decode(result)
        self._report.taken.discard(self._place)  # so that another try is the same step
        raise raised or CallError(f"a step failed: {result.message}", "fail_row")


class _Unrecorded:
    def find(self, key: str) -> None:
        return None

    def start(self, key: str, estimate: Estimate | None) -> bool:
        return True

    def finish(self, key: str, outcome: Outcome | None) -> Origin:
        return "", 0

    def is_capped(self) -> bool:
        return False


def is_in_run() -> bool:
    return (context := CURRENT.get()) is not None and not isinstance(context.log, _Unrecorded)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Outside a run: let the block make steps, of which nothing is kept. Raises `ExecutionError`."""
    setup = Setup({}, os.getcwd())
    token = CURRENT.set(CallContext(None, None, bool, setup=setup, log=_Unrecorded()))
    setup.cleanup.callback(CURRENT.reset, token)
    try:
        with setup.cleanup:
            yield
    except CallError as error:
        raise ExecutionError(str(error)) from None


def step(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function inside a builder's function, and record its result as a step of that row.

    It is reused while the function's code and arguments are the same, whatever happens to the code around it.
    The result comes back as a cell's value would. An exception is recorded and raised, and not reused. For an
    `async def` function, await the step. Outside a run this just makes the call.
    """
    if not is_in_run():
        return function(*args, **kwargs)
    arguments = dict(enumerate(args, 1)) | kwargs
    return cast(T, function_step(function, partial(function, *args, **kwargs), arguments))


def function_step(function: Callable[..., Any], work: Callable[[], Any], arguments: Mapping[Any, Any]) -> Any:
    """`work` runs `function` with `arguments`. It is awaitable if it is an `async def` function."""
    name, shown = name_of_function(function), {str(key): each for key, each in arguments.items()}
    try:
        given = [[key, _content(each, strict=True)] for key, each in sorted(shown.items())]
    except UnstorableError as error:
        raise ArgumentError(f"step({name}): an argument cannot be recorded: {error}") from None
    pending = PendingStep([_content(function) if is_in_run() else name, given], [name, given])
    detail = {"function": name, "arguments": shown}
    return pending.run_async(work, detail) if inspect.iscoroutinefunction(work) else pending.run(work, detail)


def name_of_function(function: Any) -> str:
    inner = function.func if isinstance(function, partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


def _content(value: Any, *, strict: bool = False, within: tuple[int, ...] = ()) -> Any:
    """What stands for a value in a step's key. Unless `strict`, a live object counts only by its class."""
    inner = partial(_content, strict=strict, within=(*within, id(value)))
    if id(value) in within:
        return None
    if isinstance(value, partial):
        return [inner(value.func), list(map(inner, value.args)), inner(value.keywords)]
    if inspect.ismethod(value):
        return [inner(value.__func__), inner(value.__self__, strict=False)]
    if inspect.isroutine(value) or inspect.isclass(value) or hasattr(value, "__wrapped__"):
        code = _code_of(value := inspect.unwrap(value))
        held = []
        for cell in (getattr(value, "__closure__", None) or ()) if code else ():
            with suppress(ValueError):  # it has no value yet
                held.append(inner(cell.cell_contents, strict=False))
        if code and inspect.isfunction(value) and "<" in value.__qualname__:
            # The code of a lambda or an inner function does not tell its defaults: `lambda t=text: ...`.
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            held += [inner(each, strict=False) for each in defaults]
        return [code or value.__module__, value.__qualname__, held]
    if type(value) is dict:
        return [[repr(key), inner(each)] for key, each in value.items()]
    if type(value) in (list, tuple):
        return list(map(inner, value))
    try:
        if is_table(value):
            return [[name, column.digest] for name, column in to_frame(value).columns.items()]
        return [hashing.digest(plain(value)), _code_of(type(value))]
    except UnstorableError:
        if (code := _code_of(type(value))) and hasattr(value, "__dict__"):
            return [code, inner(vars(value), strict=False)]
        if strict:
            raise
        return type(value).__qualname__


def _code_of(defined: Any) -> str | None:
    """A hash of the user's code that a function or class reaches. None for one that is installed."""
    setup: Setup = current_call("step").setup
    module, qualified = str(defined.__module__), defined.__qualname__
    place = (module, qualified, getattr(defined, "__code__", None))
    if place not in setup.fingerprints:
        name, facts, imports = module.rpartition(".")[2], list[Any](), [module]
        if setup.loader.has(module):
            try:
                traced = fingerprint(setup.modules, name, qualified.partition(".")[0])
                facts, imports = [traced.digest], list(traced.reached_imports)
            except BuilderError:  # it has no name in its module, so all of that counts
                facts, imports = [setup.modules[name]], []
            with suppress(OSError, TypeError):  # all lambdas have the same name
                facts += [inspect.getsource(defined)] if "<lambda>" in qualified else []
        if packages := find_own_packages(imports):
            facts.append(packages.digest)
        setup.fingerprints[place] = hashing.digest(facts) if facts else None
    return setup.fingerprints[place]
