"""A rivers user's program. It runs on rivers-dbt or on the bundled integration, whichever is installed.

`dbt_on_rivers.py PROJECT WORK RUNS` prints when each run began and ended. WORK is `all` the models, `one`, the
first `quarter` of 2,000, or three definitions with `selections`. With `BENCH_FORM=each`, each model is a step.
"""

import os
import sys
import time

import rivers as rs
from rivers.integrations.dbt import DbtProject, DbtResource
from rivers.testing import memory_storage

folder, work, runs = sys.argv[1], sys.argv[2], int(sys.argv[3])
project = DbtProject(project_dir=folder, profiles_dir=folder)


def step(name, **selection):
    @project.assets(name=name, **selection)
    def models(context, dbt: DbtResource):
        yield from dbt.cli(["build"], context)

    return models


if work == "selections":
    assets = [
        step("early", select="path:models/layer0"),
        step("middle", select="+layer2", exclude="layer0"),
        step("late", select="layer3+"),
    ]
    assert sum(len(each.output_defs) for each in assets) == 2000
elif os.environ.get("BENCH_FORM") == "each":
    assets = project.model_assets()
else:
    assets = [step("models")]
if runs:
    repo = rs.CodeRepository(assets=assets, resources={"dbt": DbtResource(project_dir=project)})
    repo.resolve(memory_storage())
for _ in range(runs):
    selection = {"one": ["m0000"], "quarter": [f"m{number:04}" for number in range(500)]}.get(work)
    print("\nbegan", time.time(), flush=True)
    assert repo.materialize(selection).success
    print("\nended", time.time(), flush=True)
