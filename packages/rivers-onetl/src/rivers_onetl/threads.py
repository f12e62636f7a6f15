"""Two things that onETL's writers do are not safe when several threads do them at once."""

import contextlib
import threading
from collections.abc import Iterator
from typing import IO, Any

import onetl.log

_turn = threading.Lock()


def prepare(spark: Any) -> None:
    from pyspark.java_gateway import ensure_callback_server_started

    vars(onetl.log)["redirect_stdout"] = _redirect_stdout
    # The first writer starts py4j's callback server, and a second one would use it half started.
    with _turn:
        ensure_callback_server_started(spark.sparkContext._gateway)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _redirect_stdout(buffer: IO[str]) -> Iterator[None]:
    """onETL catches `printSchema()` this way. Two that overlap would leave `sys.stdout` in a buffer for good."""
    with _turn, contextlib.redirect_stdout(buffer):
        yield
