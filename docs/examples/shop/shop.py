"""A tea shop's SQLite database → Sling → a DuckDB warehouse → dbt → a Python asset."""

from pathlib import Path

import pyarrow as pa
import rivers as rs
from rivers.integrations.duckdb import DuckDBIOHandler, DuckDBResource

from rivers_dbt import DbtProject, DbtResource, sources_from
from rivers_sling import SlingConnection, SlingReplication, SlingResource

HERE = Path(__file__).resolve().parent
SHOP = HERE / ".demo" / "shop.sqlite"
WAREHOUSE = HERE / ".demo" / "warehouse.duckdb"

warehouse = DuckDBIOHandler(resource=DuckDBResource(database=str(WAREHOUSE)))
loads = SlingReplication(HERE / "replication.yaml").stream_assets(group="raw")

project = DbtProject(HERE / "analytics", profiles_dir=HERE / "analytics", source_asset_fn=sources_from(*loads))
project.prepare(if_stale=True)
models = project.model_assets(group="analytics", io_handler=warehouse)


@rs.Asset(group="reports", io_handler=warehouse)
def best_sellers(tea_revenue: pa.Table) -> pa.Table:
    return tea_revenue.sort_by([("cents", "descending")]).slice(0, 3)


connections = [
    SlingConnection(name="SHOP", type="sqlite", instance=SHOP),
    SlingConnection(name="WAREHOUSE", type="duckdb", instance=WAREHOUSE),
]
repo = rs.CodeRepository(
    assets=[*loads, *models, best_sellers],
    resources={"sling": SlingResource(connections=connections), "dbt": DbtResource(project_dir=project)},
)
