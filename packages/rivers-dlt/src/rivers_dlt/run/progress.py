"""Follows dlt through extract, normalize and load: logs where it is, and counts rows."""

import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dlt.common.runtime.collector_base import Collector

import rivers_integration_kit as kit
from rivers_dlt.errors import OutOfTime

LOG_EVERY = 10.0
_LOOK_EVERY = 0.2

Block = contextlib.AbstractContextManager[None]


class Progress(Collector):
    """Stands in for the pipeline's own collector, and passes everything on to it.

    Attributes:
        counts: The counters of the running or last stage: rows by table, or jobs.
        extracted: Rows of the running turn, by resource and table.
        on_rows: Is told whenever a resource has given rows.
    """

    def __init__(self, inner: Collector, log: logging.Logger, limit: kit.TimeLimit) -> None:
        self.counts: Counter[str] = Counter()
        self.extracted: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.on_rows: Callable[[str], None] = lambda resource: None
        self._inner, self.log, self._limit = inner, log, limit
        self._resource: str | None = None
        self._turns: Iterator[Block] = iter(())
        self._stack = contextlib.ExitStack()
        self._stage = ""
        self._next_look = self._next_line = 0.0
        for hook in ("on_start_trace", "on_start_trace_step", "on_end_trace_step", "on_end_trace"):
            setattr(self, hook, getattr(inner, hook))

    @contextlib.contextmanager
    def stage(self, name: str, what: str, turns: Iterable[Block] = ()) -> Iterator[None]:
        """Log a stage.

        Args:
            name: extract, normalize or load.
            what: The resources that it works on.
            turns: Each surrounds one reading of a source. Only there can state be changed in step with the package.
        """
        if name != "load":  # that was asked before the destination was told of the load
            self.check_time()
        started = time.monotonic()
        self.counts, self.extracted = Counter(), defaultdict(Counter)
        self._stage, self._turns, self._next_line = name, iter(turns), started + LOG_EVERY
        self.log.info(f"{name}: started on {what}")
        yield
        self.log.info(f"{name}: done in {time.monotonic() - started:.1f} s, {self._summary()}")

    def reading(self, resource: str) -> None:
        self._resource = resource

    def update(
        self,
        name: str,
        inc: int = 1,
        total: Any = None,
        inc_total: Any = None,
        message: Any = None,
        label: Any = None,
    ) -> None:
        self._inner.update(name, inc, total, inc_total, message, label)
        if label is None:
            self.counts[name] += inc
            if self._resource is not None:
                self.extracted[self._resource][name] += inc
                if inc and name != "Resources":
                    self.on_rows(self._resource)
        if (now := time.monotonic()) > self._next_look:
            self._next_look = now + _LOOK_EVERY
            if self._stage != "load":  # a load that stops halfway leaves half-written tables
                kit.sleep(0)
                self.check_time()
            if now > self._next_line:
                self._next_line = now + LOG_EVERY
                self.log.info(f"{self._stage}: {self._summary()} so far")

    def __enter__(self) -> "Progress":
        self._start(self.step)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._stop()
        self._stack.__exit__(kind, error, traceback)

    def _start(self, step: str) -> None:
        if turn := next(self._turns, None):
            self.extracted.clear()
            self._stack.enter_context(turn)
        self._inner(step).__enter__()

    def _stop(self) -> None:
        self._resource = None
        self._inner._stop()

    def check_time(self) -> None:
        try:
            self._limit.check()
        except kit.ToolTimeout as error:
            raise OutOfTime(str(error)) from None

    def _summary(self) -> str:
        if self._stage == "load":
            return f"{self.counts['Jobs']} jobs"
        rows = (n for name, n in self.counts.items() if name not in ("Resources", "Files", "_dlt_pipeline_state"))
        return f"{sum(rows):,} rows"
