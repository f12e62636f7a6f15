"""Mends two things in onETL's writers that go wrong between threads."""

import contextlib
import threading
from collections.abc import Iterator
from typing import IO

import onetl.log
from onetl._metrics.listener.base import BaseSparkListener

_redirecting = threading.Lock()


def install() -> None:
    vars(onetl.log)["redirect_stdout"] = _redirect_stdout
    # Each write takes its listener off Spark, and `__del__` does so again, while py4j holds its pool's lock. Spark
    # needs that lock to take off the listener of a later write, and the two then wait for each other for ever.
    BaseSparkListener.__del__ = lambda self: None  # type: ignore[method-assign]


@contextlib.contextmanager
def _redirect_stdout(buffer: IO[str]) -> Iterator[None]:
    """onETL catches `printSchema()` this way. Two that overlap would leave `sys.stdout` in a buffer for good."""
    with _redirecting, contextlib.redirect_stdout(buffer):
        yield
