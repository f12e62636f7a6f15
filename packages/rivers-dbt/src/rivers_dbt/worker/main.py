"""Runs a dbt command in this process."""

import atexit
import gc
import json
import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

from ..compat import kept_project, patches
from ..compat.imports import without_recorder
from ..compat.report_options import ReportOptions

with without_recorder():
    patches.apply()

    from dbt.cli.main import dbtRunner

    from ..compat.reporter import Reporter

_DEBUG_EVENTS_REPORTED = ("NodeFinished", "EndRunResult", "GenericExceptionOnRun")
# Python's own thresholds make it walk through a large manifest again and again, for half of a short run.
_GC_THRESHOLDS = (100_000, 20, 100)
# dbt's threads share one interpreter. Each runs until its next query, rather than take turns every 5 ms.
_SWITCH_INTERVAL = 0.05


def main(job_file: Path) -> NoReturn:
    code = run(job_file)
    wind_down()
    os._exit(code)


def run(job_file: Path) -> int:
    """Run the job that `launch` wrote, and return the code that the `dbt` command would exit with."""
    job = json.loads(job_file.read_bytes())
    sys.argv = ["dbt", *job["args"]]  # dbt reads it for `invocation_args_dict`
    report = ReportOptions(**job["report"])
    reporter = Reporter(report, Path(job["target_path"]))
    patches.DEBUG_EVENTS_HEARD.clear()
    if not report.debug:
        patches.DEBUG_EVENTS_HEARD[reporter] = _DEBUG_EVENTS_REPORTED
    manifest = patches.manifest_for_listing(Path(job["manifest"])) if job.get("manifest") else kept_project.manifest
    if not gc.isenabled():
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)
        gc.enable()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    return reporter.finish(dbtRunner(manifest, callbacks=[reporter]).invoke(job["args"]))


def wind_down() -> None:
    """What Python does at its end, except to free each object, which takes a second in a large project."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
