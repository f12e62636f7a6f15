"""A program that materializes a project, so that a test can send its step real signals."""

import os
import sys
from pathlib import Path

import rivers as rs
from dbt_runs import run

from rivers_dbt import DbtProject, DbtResource

if __name__ == "__main__":
    project = DbtProject(sys.argv[1])

    @project.assets()
    def models(context, dbt: DbtResource):
        Path(dbt.project_dir, "step.pid").write_text(str(os.getpid()))
        yield from dbt.cli(["build"], context)

    run(project, models, executor=rs.Executor.parallel(2) if sys.argv[2] == "parallel" else None)
