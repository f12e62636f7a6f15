"""What only shows when several plugins run side by side."""

import sqlite3
import time

import duckdb
import rivers as rs

from rivers_dbt import DbtProject, DbtResource
from rivers_integration_kit.testing import materialize, wait_until
from rivers_sling import SlingConnection, SlingReplication, SlingResource


def test_two_sling_steps_and_a_dbt_step_take_turns_on_a_duckdb_file_that_an_asset_holds_open(tmp_path):
    warehouse, opened = tmp_path / "warehouse.duckdb", tmp_path / "opened"
    with sqlite3.connect(tmp_path / "farm.db") as farm:
        farm.executescript(
            "CREATE TABLE hens AS SELECT CAST(1 AS INT) AS id; CREATE TABLE goats AS SELECT CAST(2 AS INT) AS id"
        )
    (tmp_path / "models").mkdir()
    (tmp_path / "models/barns.sql").write_text("select 3 as id")
    (tmp_path / "dbt_project.yml").write_text("{name: farm, profile: farm}")
    target = f"{{type: duckdb, path: '{warehouse}', schema: raw}}"
    (tmp_path / "profiles.yml").write_text(f"farm: {{target: dev, outputs: {{dev: {target}}}}}")
    project = DbtProject(tmp_path, profiles_dir=tmp_path)
    project.prepare()

    @rs.Asset
    def holder() -> rs.Materialization:
        with duckdb.connect(warehouse):
            opened.touch()
            time.sleep(3)
        return rs.Materialization()

    def load(table):
        streams = {f"main.{table}": {"object": f"raw.{table}", "mode": "full-refresh"}}
        replication = SlingReplication({"source": "FARM", "target": "WAREHOUSE", "streams": streams})

        @replication.assets(name=table)
        def step(context, sling):
            wait_until(opened.exists)
            yield from sling.replicate(context, replication)

        return step

    @project.assets()
    def models(context, dbt):
        wait_until(opened.exists)
        yield from dbt.cli(["build"], context)

    connections = [
        SlingConnection(name="FARM", type="sqlite", instance=tmp_path / "farm.db"),
        SlingConnection(name="WAREHOUSE", type="duckdb", instance=warehouse),
    ]
    resources = {"sling": SlingResource(connections=connections), "dbt": DbtResource(project_dir=project)}
    outcome = materialize([holder, load("hens"), load("goats"), models], resources, executor=rs.Executor.parallel(5))

    assert outcome.failed == {}
    assert f"Waiting for {warehouse}: another step is writing it." in outcome.log
    with duckdb.connect(warehouse) as database:
        rows = database.sql("FROM raw.hens UNION FROM raw.goats UNION FROM raw.barns ORDER BY 1").fetchall()
    assert rows == [(1,), (2,), (3,)]
