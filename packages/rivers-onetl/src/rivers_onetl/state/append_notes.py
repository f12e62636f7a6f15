"""Notes by which an append tells the retries of its run not to repeat it. rivers retries a plain asset regardless."""

import contextlib
import functools
import hashlib
import json
import uuid
from typing import Any

from obstore.exceptions import AlreadyExistsError

import rivers_integration_kit as kit

_FORMAT = 1


class AppendNotes:
    """The notes on one output's appends to one target. `store` is one of obstore's."""

    def __init__(self, store: Any, context: kit.Context, output: str, target: str) -> None:
        self._store, self._attempt = store, _attempt_of(context)
        self._about = {"run": context.run_id, "asset": output, "target": target}
        self._under_way = _name("append", self._about)
        # Without the run in its name, so that the next run's takes its place and they do not pile up.
        self._finished = _name("appended", [output, target, [each.key for each in kit.partitions_of(context)]])

    def begin(self) -> str | None:
        """Note that an append is under way, or say what an earlier attempt of this run has done."""
        with contextlib.suppress(FileNotFoundError):
            last = json.loads(bytes(self._store.get(self._finished).bytes()))
            if last["run"] == self._about["run"] and last["attempt"] != self._attempt:
                return "has appended its rows to"
        try:
            self._store.put(self._under_way, self._text(), mode="create")
        except AlreadyExistsError:
            return "broke off, and may have left rows in"
        return None

    def end(self, *, may_repeat: bool) -> None:
        """The append has finished, or has left nothing."""
        with contextlib.suppress(Exception):  # a note that stays costs its own run a retry, and no other run anything
            if not may_repeat:
                self._store.put(self._finished, self._text(attempt=self._attempt))
            self._store.delete(self._under_way)

    def _text(self, **more: str) -> bytes:
        return json.dumps({"format": _FORMAT, **self._about, **more}).encode()


@functools.lru_cache(maxsize=1024)
def _attempt_of(context: kit.Context) -> str:
    """rivers does not number a step's attempts, but gives each a context of its own."""
    return uuid.uuid4().hex


def _name(kind: str, about: object) -> str:
    return f"onetl-{kind}-{hashlib.sha256(json.dumps(about).encode()).hexdigest()[:32]}.json"
