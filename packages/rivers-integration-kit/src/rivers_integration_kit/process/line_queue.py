"""Carries a tool's output from the threads that read it to the one that uses it."""

import collections
import threading
from typing import Generic, TypeVar

T = TypeVar("T")

_FULL = 1 << 19


class LineQueue(Generic[T]):
    """A queue that is bounded by the size of its items, and that can be closed."""

    def __init__(self) -> None:
        self._items: collections.deque[tuple[T, int]] = collections.deque()
        self._size = 0
        self._closed = False
        lock = threading.Lock()
        self._has_room, self._has_items = threading.Condition(lock), threading.Condition(lock)

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T, size: int) -> None:
        """Wait for room. Once the queue is closed, the item is dropped."""
        with self._has_room:
            while self._size >= _FULL and not self._closed:
                self._has_room.wait()
            if not self._closed:
                self._items.append((item, size))
                self._size += size
                self._has_items.notify()

    def get(self, seconds: float) -> T | None:
        """The oldest item, or None if none comes within `seconds`."""
        with self._has_items:
            if not self._items:
                self._has_items.wait(seconds)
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
