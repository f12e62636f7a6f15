"""Sling and dlt load one warehouse, dbt joins their tables, and a Python asset reads the result."""

from datetime import date
from pathlib import Path

import dlt
import pyarrow as pa
import rivers as rs
from rivers.integrations.duckdb import DuckDBIOHandler, DuckDBResource

from rivers_dbt import DbtProject, DbtResource, sources_from
from rivers_dlt import DltSourceAssets
from rivers_sling import SlingConnection, SlingReplication, SlingResource

HERE = Path(__file__).resolve().parent
WAREHOUSE = str(HERE / "city.duckdb")

streams = {f"file://{HERE}/rides.csv": {"object": "docks.rides", "mode": "full-refresh"}}
rides = SlingReplication({"source": "LOCAL", "target": "CITY", "streams": streams}).stream_assets()


@dlt.source
def weather():
    days = [{"day": date(2026, 5, day), "sky": sky} for day, sky in [(1, "sun"), (2, "rain"), (3, "sun")]]
    return dlt.resource(days, name="skies", write_disposition="replace")


pipeline = dlt.pipeline("bikes", destination=dlt.destinations.duckdb(WAREHOUSE), dataset_name="weather")
skies = DltSourceAssets(weather, pipeline=pipeline).resource_assets()

project = DbtProject(HERE, profiles_dir=HERE, source_asset_fn=sources_from(rides, skies))
project.prepare(if_stale=True)
models = project.model_assets(io_handler=DuckDBIOHandler(resource=DuckDBResource(database=WAREHOUSE)))


@rs.Asset
def report(rides_by_sky: pa.Table) -> rs.Materialization:
    counts = {row["sky"]: row["rides"] for row in rides_by_sky.to_pylist()}
    print(f"{counts['sun']} rides in the sun, {counts['rain']} in the rain")
    return rs.Materialization(metadata=counts)


sling = SlingResource(connections=[SlingConnection(name="CITY", type="duckdb", instance=WAREHOUSE)])
repo = rs.CodeRepository(
    assets=[*rides, *skies, *models, report], resources={"sling": sling, "dbt": DbtResource(project_dir=project)}
)

if __name__ == "__main__":
    repo.materialize()
