"""Adds up CPU time. As a script, it runs the worker's `boot.py` and times our reporting inside dbt's process."""

import atexit
import gc
import importlib
import importlib.util
import os
import runpy
import sys
import threading
import time
from pathlib import Path

SECONDS_FILE = "BENCH_SECONDS_FILE"
WORKER = "_rivers_dbt_worker"


class Stopwatch:
    """Counts the CPU time of whichever threads are inside it."""

    def __init__(self):
        self._entered, self._laps = threading.local(), []

    def __enter__(self):
        self._entered.at = time.thread_time()

    def __exit__(self, *error):
        self._laps.append(time.thread_time() - self._entered.at)

    @property
    def seconds(self):
        return sum(self._laps)

    def time(self, owner, name):
        """Count each call of this method."""
        method = getattr(owner, name)

        def timed(*arguments):
            with self:
                return method(*arguments)

        setattr(owner, name, timed)


if __name__ == "__main__":
    del sys.argv[0]
    gc.disable()
    spec = importlib.util.spec_from_file_location(WORKER, Path(sys.argv[0]).with_name("__init__.py"))
    sys.modules[WORKER] = importlib.util.module_from_spec(spec)
    reporter = importlib.import_module(f"{WORKER}.main").Reporter
    reporting, describing = Stopwatch(), Stopwatch()
    reporting.time(reporter, "__call__")
    reporting.time(reporter, "finish")
    describing.time(importlib.import_module(f"{WORKER}.describe").Describer, "_flush")
    atexit.register(lambda: Path(os.environ[SECONDS_FILE]).write_text(str(reporting.seconds + describing.seconds)))
    runpy.run_path(sys.argv[0], run_name="__main__")
