"""Mends what goes wrong in onETL's and Hadoop's writers between threads, and after a kill."""

import contextlib
import secrets
import threading
from collections.abc import Iterator
from typing import IO, Any

import onetl.log

_redirecting = threading.Lock()
_ATTEMPT = str(secrets.randbelow(2**31))


def install(spark: Any) -> None:
    vars(onetl.log)["redirect_stdout"] = _redirect_stdout
    with contextlib.suppress(ImportError):  # without the listener there is no deadlock
        from onetl._metrics.listener.base import BaseSparkListener

        # Each write takes its listener off Spark, and `__del__` does so again, while py4j holds its pool's lock. Spark
        # needs that lock to take off the listener of a later write, and the two then wait for each other for ever.
        BaseSparkListener.__del__ = lambda self: None  # type: ignore[method-assign]
    # Hadoop stages files in `_temporary/<attempt>`, and commits all that it finds there, also what a killed job left.
    spark.conf.set("mapreduce.job.application.attempt.id", _ATTEMPT)


@contextlib.contextmanager
def _redirect_stdout(buffer: IO[str]) -> Iterator[None]:
    """onETL catches `printSchema()` this way. Two that overlap would leave `sys.stdout` in a buffer for good."""
    with _redirecting, contextlib.redirect_stdout(buffer):
        yield
