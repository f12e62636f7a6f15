"""One Spark start for each process."""

import collections
import contextlib
import functools
import importlib.util
import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

import rivers_integration_kit as kit
from rivers_onetl.compat import spark_context
from rivers_onetl.errors import OnetlError
from rivers_onetl.run import secrets

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

INSTALL_PYSPARK = 'pip install "pyspark<4.3"'
INSTALL_JAVA = "Install Java 17 (on Debian: apt-get install openjdk-17-jre-headless), or set JAVA_HOME."
LOCAL = "local[*]"

# What spark-submit needs in order to start the JVM. Only these go on its command line, where any user can read them.
_AT_LAUNCH = re.compile(
    r"spark\.(master|jars(\..*)?|files|archives|submit\..*|kerberos\..*|driver\.(memory|(default|extra)\w+))"
)
# The UI shows the job's queries to anyone who can reach the machine.
_DEFAULTS = {"spark.app.name": "rivers", "spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
_LOOPBACK = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}

_starting = threading.Lock()
_sessions: dict[frozenset[tuple[str, str]], "SparkSession"] = {}
_launched_with: dict[str, str] = {}
_started_with: dict[str, str] = {}


def find_java() -> str | None:
    home = os.environ.get("JAVA_HOME")
    return shutil.which("java", path=os.path.join(home, "bin") if home else None)


def session(settings: Mapping[str, str]) -> "SparkSession":
    """The session with these settings. Those that differ only in SQL settings share the JVM and its executors."""
    if importlib.util.find_spec("pyspark") is None:
        raise OnetlError(f"Spark is not installed. Install it with: {INSTALL_PYSPARK}")
    from pyspark.sql import SparkSession

    key = frozenset(settings.items())
    with _starting:
        spark_context.forget_dead_jvm()
        if spark_context.active() is None:
            _sessions.clear()
            _start(settings)
        if key not in _sessions or _sessions[key].sparkContext is not spark_context.active():
            _sessions[key] = _configured(SparkSession.builder.getOrCreate().newSession(), settings)
        return _sessions[key]


def ending_with_this_process() -> contextlib.AbstractContextManager[None]:
    """After a kill the JVM takes a moment to notice, in which it could commit behind the next writer's back."""
    jvm = spark_context.jvm_process()
    if jvm is None or sys.platform == "win32":
        return contextlib.nullcontext()
    return kit.if_orphaned(functools.partial(os.kill, jvm.pid, signal.SIGKILL))


def _start(settings: Mapping[str, str]) -> None:
    from pyspark.sql import SparkSession

    global _launched_with, _started_with
    full = _DEFAULTS | {"spark.master": LOCAL} | dict(settings)
    if re.fullmatch(r"local(\[.*\])?", full["spark.master"]):
        full = _LOOPBACK | full
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # or a UDF would run in the first python3 on the PATH
    later = {name: value for name, value in full.items() if name == "spark.master" or not _AT_LAUNCH.fullmatch(name)}
    if not spark_context.has_jvm():  # after `spark.stop()` the JVM is still there, as it was launched
        _launched_with = {name: value for name, value in full.items() if _AT_LAUNCH.fullmatch(name)}
        _launch(_launched_with)
    SparkSession.builder.config(map=dict(later)).getOrCreate()
    _started_with = _launched_with | later


def _configured(spark: "SparkSession", settings: Mapping[str, str]) -> "SparkSession":
    in_force = dict(spark.sparkContext.getConf().getAll()) | _started_with
    wanted = ({"spark.master": LOCAL} if _started_with else {}) | dict(settings)
    changed = {name: value for name, value in wanted.items() if in_force.get(name) != value}
    if fixed := [name for name in changed if not spark.conf.isModifiable(name)]:
        raise OnetlError(
            f"Spark already runs in this process with another {', '.join(fixed)}, which only a new start can set. "
            "Give the resources of one repository the same value."
        )
    for name in _started_with.keys() - wanted.keys():
        if spark.conf.isModifiable(name):
            spark.conf.unset(name)  # another resource's setting, which came in with the start
    for name, value in changed.items():
        spark.conf.set(name, value)
    return spark


def _launch(settings: Mapping[str, str]) -> None:
    """Start the JVM with its output masked."""
    if find_java() is None and "PYSPARK_GATEWAY_PORT" not in os.environ:
        raise OnetlError(f"Spark needs Java, and none was found. {INSTALL_JAVA}")
    reading, writing = os.pipe()
    tail: collections.deque[str] = collections.deque(maxlen=40)
    relay = threading.Thread(target=_relay, args=(reading, tail), daemon=True)
    relay.start()
    try:
        with open(writing, "wb") as output:
            spark_context.launch(settings, output)
    except kit.ToolError:
        raise
    except RuntimeError as error:
        relay.join(5)
        raise OnetlError(f"Spark did not start:\n{''.join(tail)}") from error


def _relay(descriptor: int, tail: collections.deque[str]) -> None:
    with open(descriptor, encoding="utf-8", errors="replace") as output:
        for line in map(secrets.masker.mask, output):
            tail.append(line)
            with contextlib.suppress(OSError, ValueError):  # the JVM would block if nobody read on
                sys.stderr.write(line)
