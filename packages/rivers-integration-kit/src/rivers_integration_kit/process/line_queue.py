"""Carries a tool's output from the threads that read it to the one that uses it."""

import collections
import threading
from typing import Generic, TypeVar

T = TypeVar("T")

_FULL = 1 << 19


class LineQueue(Generic[T]):
    """A queue of bounded size, in which an item that is not urgent waits for the consumer and does not wake it."""

    def __init__(self) -> None:
        self._items: collections.deque[tuple[T, int]] = collections.deque()
        self._size = 0
        self._closed = False
        lock = threading.Lock()
        self._has_room, self._calls = threading.Condition(lock), threading.Condition(lock)

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T, size: int, *, urgent: bool) -> None:
        """Wait for room. Once the queue is closed, the item is dropped."""
        with self._has_room:
            while self._size >= _FULL and not self._closed:
                self._has_room.wait()
            if not self._closed:
                self._items.append((item, size))
                self._size += size
                if urgent or self._size >= _FULL // 2:  # so that the sender need not stop
                    self._calls.notify()

    def get(self, seconds: float) -> T | None:
        """The oldest item. An empty queue first waits for an urgent one, but no longer than `seconds`."""
        with self._calls:
            if not self._items:
                self._calls.wait(seconds)
            if not self._items:
                return None
            item, size = self._items.popleft()
            self._size -= size
            self._has_room.notify()
            return item

    def close(self) -> None:
        with self._has_room:
            self._closed = True
            self._has_room.notify_all()
