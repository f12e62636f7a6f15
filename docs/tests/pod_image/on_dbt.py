import os

import rivers as rs

from rivers_dbt import DbtProject, DbtResource

engine = os.environ["ENGINE"]
project = DbtProject(
    "warehouse",
    executable=os.environ.get("PROGRAM"),
    asset_def_fn=lambda node: node.output_def(name=f"{engine}_{node.asset_name}"),
)
project.prepare(if_stale=True)


@project.assets(retry=rs.RetryPolicy(max_retries=1, retry_on=rs.RetryOn.TRANSIENT))
def models(context, dbt):
    yield from dbt.cli(["build"], context)


repo = rs.CodeRepository(
    [models], resources={"dbt": DbtResource(project_dir=project)}, default_executor=rs.Executor.kubernetes()
)
