"""A timeout for work that has no process of its own to stop."""

import math
import time

from rivers_integration_kit.errors import ToolTimeout
from rivers_integration_kit.process.iteration import sleep


class TimeLimit:
    """Counts from its creation. The work must call `check` or `sleep`, from any thread, wherever it can stop.

    Args:
        seconds: The `timeout`. None is no limit.
        name: What the error calls the work.
    """

    def __init__(self, seconds: float | None, name: str) -> None:
        self._seconds, self._name = seconds, name
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def remaining(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    def check(self) -> None:
        """Raise `ToolTimeout` once the time is up."""
        if not self.remaining:
            raise ToolTimeout(f"{self._name} was stopped: it ran for longer than its timeout of {self._seconds:g} s.")

    def sleep(self, seconds: float) -> None:
        """The kit's `sleep`, but no longer than the limit allows."""
        sleep(min(seconds, self.remaining))
        self.check()
