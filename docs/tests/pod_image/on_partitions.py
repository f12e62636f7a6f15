from datetime import datetime
from pathlib import Path

import rivers as rs

from rivers_dbt import DbtProject, DbtResource, sources_from
from rivers_sling import SlingConnection, SlingReplication, SlingResource

days = rs.PartitionsDefinition.daily(start=datetime(2024, 3, 1))
streams = {"public.pours": {"object": "raw.pours", "mode": "backfill", "primary_key": "id", "update_key": "day"}}
loads = SlingReplication({"source": "PG", "target": "PG", "streams": streams}).stream_assets(partitions_def=days)

project = DbtProject("by_day", profiles_dir=Path("warehouse").resolve(), source_asset_fn=sources_from(*loads))
project.prepare(if_stale=True)
daily = project.model_assets(select="daily_cups", partitions_def=days)

repo = rs.CodeRepository(
    [*loads, *daily, *project.model_assets(select="all_cups")],
    resources={
        "sling": SlingResource(connections=[SlingConnection(name="PG", url="${WAREHOUSE}")]),
        "dbt": DbtResource(project),
    },
    default_executor=rs.Executor.kubernetes(),
)
