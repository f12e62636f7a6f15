"""Runs one dbt command in this process, and ends the process."""

import atexit
import gc
import importlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

from dbt.cli.main import dbtRunner

from .report import Reporter
from .wanted import Wanted


def preload(adapter: str) -> None:
    """Import what dbt would import during a run."""
    for module in ("dbt.task.build", f"dbt.adapters.{adapter}"):
        importlib.import_module(module)


def main(job_file: Path) -> NoReturn:
    """Run the job that `launch` wrote, and exit with the code that the `dbt` command would give."""
    job = json.loads(job_file.read_bytes())
    sys.argv = ["dbt", *job["args"]]  # dbt reads it for `invocation_args_dict`
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    gc.enable()
    reporter = Reporter(Wanted(**job["wanted"]), Path(job["target_path"]))
    _exit(reporter.finish(dbtRunner(callbacks=[reporter]).invoke(job["args"])))


def _exit(code: int) -> NoReturn:
    """End as Python does, but without freeing each object, which takes a second in a large project."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
