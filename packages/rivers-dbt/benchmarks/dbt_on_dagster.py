"""The same program as `dbt_on_rivers.py`, for dagster-dbt."""

import os
import sys
import time

import dagster as dg
from dagster_dbt import DbtCliResource, DbtProject, dbt_assets

folder, work, runs = sys.argv[1], sys.argv[2], int(sys.argv[3])
project = DbtProject(project_dir=folder, profiles_dir=folder)


def step(name, **selection):
    @dbt_assets(manifest=project.manifest_path, name=name, **selection)
    def models(context: dg.AssetExecutionContext, dbt: DbtCliResource):
        yield from dbt.cli(["build"], context=context).stream()

    return models


if work == "selections":
    assets = [
        step("early", select="path:models/layer0", project=project),
        step("middle", select="+layer2", exclude="layer0"),
        step("late", select="layer3+"),
    ]
    assert sum(len(each.keys) for each in assets) == 2000
else:
    assets = [step("models")]
for _ in range(runs):
    selection = ["m0000"] if work == "one" else None
    print("\nbegan", time.time(), flush=True)
    dbt = DbtCliResource(project_dir=project, dbt_executable=os.environ.get("DBT_EXECUTABLE", "dbt"))
    assert dg.materialize(assets, selection=selection, resources={"dbt": dbt}).success
    print("\nended", time.time(), flush=True)
