"""Prints the CPU time that rivers-dbt itself takes to define and to follow a whole build: neither dbt's nor rivers'.

It counts the step's thread, the threads that read dbt's output, and our reporting inside dbt's process. Imports are
left out, because a fixed cost would hide growth. So are the patches, which stand in for dbt's own code.
"""

import os
import sys
from pathlib import Path

import rivers as rs
from dbt_stopwatch import SECONDS_FILE, Stopwatch
from rivers.testing import memory_storage

from rivers_dbt import DbtProject, DbtResource, warm
from rivers_integration_kit import process

stepping, reading = Stopwatch(), Stopwatch()
reading.time(process._Running, "read")
in_dbt = Path(sys.argv[1], "seconds.txt").absolute()
os.environ[SECONDS_FILE] = str(in_dbt)
warm.WORKER = (*warm.WORKER[:-1], str(Path(__file__).with_name("dbt_stopwatch.py")), warm.WORKER[-1])

with stepping:
    project = DbtProject(sys.argv[1])

    @project.assets()
    def models(context, dbt: DbtResource):
        with stepping:
            results = iter(dbt.cli(["build"], context))
        while True:
            with stepping:
                result = next(results, None)
            if result is None:
                return
            yield result


repo = rs.CodeRepository(assets=[models], resources={"dbt": DbtResource(project)})
repo.resolve(memory_storage())
assert repo.materialize().success
parts = stepping.seconds, reading.seconds, float(in_dbt.read_text())
print("\nstep {:.3f}, readers {:.3f}, in dbt {:.3f}".format(*parts))
print("spent", sum(parts))
