"""Numbered JSON objects under one prefix of an object store.

Creating an object only if it is absent is the one atomic step that every store has, local folders included. So a
change is always the next number, and of two writers only one gets it.
"""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from obstore.exceptions import AlreadyExistsError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_NAME = re.compile(r"/(\d{12})\.json$")


@dataclass(frozen=True)
class Series:
    store: "ObjectStore"
    prefix: str
    keep: int

    def path(self, number: int) -> str:
        return f"{self.prefix}/{number:012}.json"

    def newest(self) -> int:
        """0 when there is none."""
        return max(self._numbers(), default=0)

    def read(self, number: int) -> bytes:
        return bytes(self.store.get(self.path(number)).bytes())

    def rewrite(self, number: int, content: dict[str, Any]) -> None:
        self.store.put(self.path(number), json.dumps(content).encode())

    def append(self, after: int, content: dict[str, Any]) -> bool:
        """Write the next object, unless `after` is no longer the newest."""
        numbers = self._numbers()
        if max(numbers, default=0) != after:  # the next number may have been taken and removed since
            return False
        try:
            self.store.put(self.path(after + 1), json.dumps(content, indent=1).encode(), mode="create")
        except AlreadyExistsError:
            return False
        for number in numbers:
            if number <= after + 1 - self.keep:
                with contextlib.suppress(FileNotFoundError):
                    self.store.delete(self.path(number))
        return True

    def _numbers(self) -> list[int]:
        listed = self.store.list_with_delimiter(self.prefix)["objects"]
        return [int(found[1]) for entry in listed if (found := _NAME.search(entry["path"]))]
