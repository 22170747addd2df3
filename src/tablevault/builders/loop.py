"""Run async calls from plain code, wait inside them, and follow a call into its threads."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tablevault.builders.context import CURRENT, CallContext, time_left


async def wait_async(seconds: float) -> None:
    """As `context.wait`, for an async call."""
    for left in time_left(seconds):
        await asyncio.sleep(min(left, 0.05))


class Loop:
    """An event loop on its own thread, so that `async def` works whatever loop the caller is in."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="tablevault-async", daemon=True)
        self.is_closed = False

    def blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with any awaitable that it gives awaited, and any async generator made plain."""
        return lambda **arguments: self.awaited(function(**arguments))

    def awaited(self, result: Any) -> Any:
        if type(result) is str:
            return result
        if inspect.isasyncgen(result):
            return self._items(result)
        return self._await(result) if hasattr(result, "__await__") else result

    async def awaited_apart(self, work: Coroutine[Any, Any, Any]) -> Any:
        """For a task of another loop. The work goes on if that task is cancelled."""
        future = asyncio.run_coroutine_threadsafe(work, self._started())
        return await asyncio.shield(asyncio.wrap_future(future))

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        # A bare lock wakes the caller sooner than a future, whose result takes another turn of the loop.
        done, ending = threading.Lock(), list[Any]()

        async def guarded() -> None:
            try:
                ending.extend((await awaitable, None))
            except BaseException as error:  # SystemExit and its like would end the loop
                ending.extend((None, error))
            done.release()

        done.acquire()
        loop = self._loop or self._started()
        tasks = list[Any]()  # the loop keeps only a weak reference to a task
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(guarded())))
        while not done.acquire(timeout=0.1):  # on Windows, Ctrl-C does not end a wait for a lock
            pass
        result, error = ending
        if error is not None:
            raise error
        return result

    def _items(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        end = object()
        while (item := self._await(anext(items, end))) is not end:
            yield item

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread.start()
            return self._loop

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=self._started) as runner:
            runner.get_loop().run_forever()

    def close(self) -> None:
        """Cancel the tasks that are left, and give them a moment to close their connections."""
        was_closed, self.is_closed = self.is_closed, True
        if self._loop is not None and not was_closed:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(0.25)


def carry_calls_into_threads() -> None:
    """Make the threads that a function starts, and the work that it gives to a pool, a part of its call."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start_in_call(thread: threading.Thread) -> None:
        if (context := CURRENT.get()) and not thread.name.startswith(("tablevault", "ThreadPoolExecutor")):
            thread.run = partial(in_call, context, thread.run)  # type: ignore[method-assign]
        start(thread)

    def submit_in_call(pool: ThreadPoolExecutor, function: Any, /, *items: Any, **named: Any) -> Any:
        return submit(pool, in_call, CURRENT.get(), partial(function, *items, **named))

    threading.Thread.start, ThreadPoolExecutor.submit = start_in_call, submit_in_call  # type: ignore[method-assign,assignment]


def in_call(context: CallContext | None, work: Callable[[], Any]) -> Any:
    token = CURRENT.set(context)
    try:
        return work()
    finally:
        CURRENT.reset(token)
