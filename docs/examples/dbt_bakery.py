"""One step for each dbt model, with a Python asset between two of them. Run it with `python dbt_bakery.py`."""

import tempfile
from pathlib import Path

import duckdb
import rivers as rs

from rivers_dbt import DbtProject, DbtResource, sources_from

FILES = {
    "dbt_project.yml": "{name: bakery, profile: bakery}",
    "profiles.yml": "bakery: {target: dev, outputs: {dev: {type: duckdb, path: bakery.duckdb}}}",
    "seeds/sales.csv": "bread,loaves\nrye,12\nspelt,5\nrye,18\n",
    "models/demand.sql": "select bread, avg(loaves) as loaves from {{ ref('sales') }} group by bread",
    "models/baking_plan.sql": "select bread, ceil(loaves / 8)::int as trays from {{ source('planner', 'forecast') }}",
    "models/properties.yml": """
sources: [{name: planner, schema: main, tables: [{name: forecast}]}]
models: [{name: demand, columns: [{name: bread, data_tests: [unique, not_null]}]}]
""",
}


def main(folder: Path) -> None:
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)

    @rs.Asset(deps=[rs.AssetDef.dep("demand")], metadata={"table/schema": "main", "table/name": "forecast"})
    def forecast() -> rs.Materialization:
        with duckdb.connect(folder / "bakery.duckdb") as warehouse:
            warehouse.execute("create or replace table forecast as select bread, loaves * 1.2 as loaves from demand")
        return rs.Materialization()

    project = DbtProject(folder, source_asset_fn=sources_from(forecast))
    project.prepare(if_stale=True)
    repo = rs.CodeRepository(assets=[*project.model_assets(), forecast], resources={"dbt": DbtResource(project)})
    repo.materialize()

    with duckdb.connect(folder / "bakery.duckdb") as warehouse:
        for bread, trays in warehouse.execute("select * from baking_plan order by bread").fetchall():
            print(f"trays of {bread}: {trays}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
