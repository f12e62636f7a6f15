"""pyspark's own record of its JVM, and starting that JVM."""

import sys
from collections.abc import Mapping
from typing import IO, Any

from rivers_onetl.compat.versions import SPARK

_PROMISE = "mask the JVM's output"


def _state() -> Any:
    from pyspark import SparkContext

    if not all(hasattr(SparkContext, name) for name in ("_active_spark_context", "_gateway", "_ensure_initialized")):
        raise SPARK.lapsed(_PROMISE)
    return SparkContext


def active() -> Any:
    """The running SparkContext, or None."""
    return _state()._active_spark_context


def has_jvm() -> bool:
    return _state()._gateway is not None


def launch(settings: Mapping[str, str], output: IO[bytes]) -> None:
    """Start the JVM that pyspark will use. It ends by itself when this process does, even on SIGKILL."""
    from pyspark import SparkConf, java_gateway

    conf = SparkConf(loadDefaults=False).setAll(list(settings.items()))
    try:
        gateway = java_gateway.launch_gateway(conf, {"stdout": output, "stderr": output})  # type: ignore[no-untyped-call]
        _state()._ensure_initialized(gateway=gateway)
    except (AttributeError, TypeError) as error:
        raise SPARK.lapsed(_PROMISE) from error
    if _state()._gateway is not gateway:
        raise SPARK.lapsed(_PROMISE)


def jvm_process() -> Any:
    """The `Popen` of the JVM, if this process has started one."""
    context = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    return getattr(getattr(context, "_gateway", None), "proc", None)


def forget_dead_jvm() -> None:
    """After a crash, such as for memory, pyspark would hand out the dead session for the rest of the process."""
    state, process = _state(), jvm_process()
    if process and process.poll() is not None:
        if state._active_spark_context:
            state._active_spark_context._jsc = None
        state._gateway = state._jvm = state._active_spark_context = None


def time_zone(spark: Any, name: str | None) -> Any:
    """Java's `TimeZone` of this name, or the JVM's own."""
    if not getattr(spark, "_jvm", None):
        raise SPARK.lapsed("check the time zone of a mark")
    java = spark._jvm.java
    if name is None:
        return java.util.TimeZone.getDefault()
    return java.util.TimeZone.getTimeZone(java.time.ZoneId.of(name, java.time.ZoneId.SHORT_IDS))
