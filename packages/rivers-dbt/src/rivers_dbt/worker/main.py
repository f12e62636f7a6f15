"""Runs one dbt command in this process."""

import json
import sys
from pathlib import Path

from dbt.cli.main import dbtRunner

from .report import Reporter
from .wanted import Wanted


def main(job_file: Path) -> int:
    """Run the job that `launch` wrote, and return the exit code that the `dbt` command would give."""
    job = json.loads(job_file.read_bytes())
    sys.argv = ["dbt", *job["args"]]  # dbt reads it for `invocation_args_dict`
    reporter = Reporter(Wanted(**job["wanted"]), Path(job["target_path"]))
    return reporter.finish(dbtRunner(callbacks=[reporter]).invoke(job["args"]))
