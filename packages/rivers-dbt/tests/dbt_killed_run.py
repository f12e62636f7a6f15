"""A program that a test kills: it builds a project's `flour` and `dough`, on a storage that outlasts it."""

import sys

import rivers as rs
from dbt_projects import step
from dbt_runs import run

from rivers_dbt import DbtProject

project = DbtProject(sys.argv[1])
assets = project.model_assets() if sys.argv[2] == "model_assets" else step(project)
run(project, assets, selection=["flour", "dough"], storage=rs.Storage.embedded(f"{sys.argv[1]}/storage"))
