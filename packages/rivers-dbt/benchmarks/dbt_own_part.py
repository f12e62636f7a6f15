"""Prints the CPU time that rivers-dbt itself takes in a whole build, by part: neither dbt's nor rivers'.

The line `spent` has the import, the step's thread (defining and following), the threads that read dbt's output, and
our code inside dbt's process.
"""

import importlib
import json
import os
import sys
from pathlib import Path

import rivers as rs
from dbt_stopwatch import SECONDS_FILE, Stopwatch
from rivers.testing import memory_storage

importing, stepping, reading = Stopwatch(), Stopwatch(), Stopwatch()
with importing:
    from rivers_dbt import DbtProject, DbtResource, warm

reading.time(importlib.import_module("rivers_integration_kit.process")._Running, "read")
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
parts = {"import": importing.seconds, "step": stepping.seconds, "readers": reading.seconds}
print("\nspent", json.dumps(parts | {"in dbt": float(in_dbt.read_text())}))
