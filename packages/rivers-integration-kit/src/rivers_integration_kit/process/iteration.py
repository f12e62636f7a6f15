"""Lets one plain generator serve both `for` and `async for`."""

import contextvars
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_END: Any = object()
_stop: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)

Stopper = Callable[[], Future[Any]]
_stopper: contextvars.ContextVar[Stopper | None] = contextvars.ContextVar("stopper", default=None)


class Stopped(BaseException):
    """Raised inside a generator whose async caller was cancelled. Treat it as you treat `KeyboardInterrupt`."""


def sleep(seconds: float) -> None:
    """Wait, but raise `Stopped` as soon as the async caller is cancelled. `sleep(0)` only checks."""
    stop = _stop.get()
    if stop is not None and stop.wait(seconds):
        raise Stopped
    if stop is None and seconds:  # even a sleep of 0 gives up the processor
        time.sleep(seconds)


def stop_on(event: threading.Event) -> None:
    """Make the kit's waits in this thread raise `Stopped` once the event is set."""
    _stop.set(event)


def current_stopper() -> Stopper | None:
    """Inside a generator under `async for`, the function that closes it. Its future is done when that has happened."""
    return _stopper.get()


class Iteration(Generic[T]):
    """A generator that also works with `async for`, where it runs in a thread of its own.

    Leaving either loop closes the generator. On cancellation, the kit's waits (`Process`, `locked`, `sleep`) raise
    `Stopped` inside it, and the task ends once the generator has cleaned up.
    """

    def __init__(self, generator: Generator[T, None, Any]) -> None:
        self._generator = generator

    def __iter__(self) -> Iterator[T]:
        yield from self._generator

    def __next__(self) -> T:
        return next(self._generator)

    def close(self) -> None:
        self._generator.close()

    async def __aiter__(self) -> AsyncIterator[T]:
        import asyncio

        stop = threading.Event()
        calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        closed: Future[Any] = Future()

        def stopper() -> Future[Any]:
            stop.set()
            calls.put((self.close, closed))
            calls.put(None)
            return closed

        def serve() -> None:
            stop_on(stop)
            _stopper.set(stopper)
            for function, future in iter(calls.get, None):
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except BaseException as error:
                        future.set_exception(error)

        def call(function: Callable[[], Any]) -> asyncio.Future[Any]:
            if stop.is_set():
                raise Stopped
            future: Future[Any] = Future()
            calls.put((function, future))
            return asyncio.wrap_future(future)

        # Not a ThreadPoolExecutor: Python would wait for its thread, and so for the tool, before it exits on Ctrl-C.
        threading.Thread(target=contextvars.copy_context().run, args=(serve,), daemon=True).start()
        try:
            while (item := await call(lambda: next(self._generator, _END))) is not _END:
                yield item
        finally:
            if not stop.is_set():
                await asyncio.shield(asyncio.wrap_future(stopper()))
