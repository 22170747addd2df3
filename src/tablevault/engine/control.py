"""Halting a run: by request from any process, by Ctrl-C, or from within."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

Reason = Literal["pause", "stop", "materialize", "interrupt", "failure"]

_POLL = 0.025


class Control:
    """Whether new calls may start. It uses no lock, so a signal handler may set it."""

    def __init__(
        self,
        parent: "Control | None" = None,
        resume_id: str | None = None,
        read_request: Callable[[], Reason | None] = lambda: None,
    ) -> None:
        """`resume_id` is the operation's id, if it can be paused and resumed. A preview cannot.

        `read_request` gives the pause or stop that another process has asked for, if any.
        """
        self.resume_id = resume_id
        self.is_resumed = False
        """It ran before. So what would fail it whole, such as a missing key, is a fault of this process."""
        self.reason: Reason | None = None
        self.error: BaseException | None = None
        self.parent = parent
        self.chain: list[Control] = [self, *(parent.chain if parent else ())]
        self._read_request = read_request

    def check_requests(self) -> None:
        """Halt if another process has asked for a pause or a stop."""
        if request := self._read_request():
            self.halt(request)

    def with_resume_hint(self, message: str, then: str, separator: str = " ") -> str:
        """The message of an error that pauses the run, and how to resume it where that is possible."""
        if self.resume_id is None:
            return message
        return f'{message}{separator}The operation is paused: resume_process("{self.resume_id}") {then}.'

    def halt(self, reason: Reason, error: BaseException | None = None) -> None:
        """Start no new call. The first reason stands, except that a stop overrides a pause."""
        if self.reason is None or (self.reason == "pause" and reason in ("stop", "materialize")):
            self.error = error
            self.reason = reason

    def is_halting(self) -> bool:
        return self.reason is not None

    def raise_if_halted(self) -> None:
        if self.reason:
            raise HaltedRun

    def sleep(self, seconds: float) -> None:
        reason, deadline = self.reason, time.monotonic() + seconds
        while self.reason == reason and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL))


class HaltedRun(Exception):
    """The run ended early. Its control says why."""


@contextmanager
def catching_interrupts(control: Control) -> Iterator[None]:
    """The first Ctrl-C lets the calls in flight finish; the second leaves at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def handle(number: int, frame: Any) -> None:
        if control.reason is not None:
            raise KeyboardInterrupt
        control.halt("interrupt", KeyboardInterrupt())

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def watching(control: Control, *duties: tuple[float, Callable[[], None]]) -> Iterator[None]:
    """Do each duty at its interval, on a thread of its own. If one fails, the run is interrupted."""
    done = threading.Event()

    def watch() -> None:
        due = [time.monotonic() + interval for interval, _ in duties]
        while not done.wait(2 * _POLL):
            # Children pause and stop with their parent, but outlive its failure.
            if control.parent and (reason := control.parent.reason) and reason != "failure":
                control.halt("stop" if reason in ("stop", "materialize") else "pause")
            for number, (interval, duty) in enumerate(duties):
                if time.monotonic() >= due[number]:
                    due[number] = time.monotonic() + interval
                    try:
                        duty()
                    except Exception as error:
                        control.halt("interrupt", error)

    thread = threading.Thread(target=watch, name="tablevault-watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
