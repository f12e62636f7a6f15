"""A step for each model, all in the run's own pod. Every other step of the repository still gets a pod."""

import rivers as rs

from rivers_dbt import DbtProject, DbtResource

project = DbtProject("warehouse", asset_def_fn=lambda node: node.output_def(metadata={"rivers/executor": "parallel"}))
project.prepare(if_stale=True)

repo = rs.CodeRepository(
    assets=project.model_assets(),
    resources={"dbt": DbtResource(project_dir=project)},
    default_executor=rs.Executor.kubernetes(),
)
