"""What only shows when several plugins run side by side."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor

import duckdb
import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt import DbtProject, DbtResource
from rivers_integration_kit.testing import materialize, wait_until
from rivers_sling import SlingConnection, SlingReplication, SlingResource


def note_waits(context, folder):
    """Leave a file, with the log's line in it, once this step waits for a lock."""

    def note(record):
        if record.getMessage().startswith("Waiting for"):
            (folder / f"{context.asset_name}.waits").write_text(record.getMessage())
        return True

    context.log.addFilter(note)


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
            wait_until(lambda: len(list(tmp_path.glob("*.waits"))) == 3)
        return rs.Materialization()

    def load(table):
        streams = {f"main.{table}": {"object": f"raw.{table}", "mode": "full-refresh"}}
        replication = SlingReplication({"source": "FARM", "target": "WAREHOUSE", "streams": streams})

        @replication.assets(name=table)
        def step(context, sling):
            wait_until(opened.exists)
            note_waits(context, tmp_path)
            yield from sling.replicate(context, replication)

        return step

    @project.assets()
    def models(context, dbt):
        wait_until(opened.exists)
        note_waits(context, tmp_path)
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


def test_sling_and_dbt_take_one_lock_for_one_table_however_they_spell_it(tmp_path, postgres):
    postgres.sql("CREATE TABLE arrivals AS SELECT 1 AS id; CREATE SCHEMA raw")
    (tmp_path / "models").mkdir()
    (tmp_path / "models/crates.sql").write_text("{{ config(materialized='table') }} select 2 as id")
    (tmp_path / "dbt_project.yml").write_text("{name: port, profile: port}")
    login = f"user: {postgres.user}, password: '{postgres.password}', dbname: {postgres.database}"
    target = f"{{type: postgres, host: localhost, port: {postgres.port}, {login}, schema: raw}}"
    (tmp_path / "profiles.yml").write_text(f"port: {{target: dev, outputs: {{dev: {target}}}}}")
    project = DbtProject(tmp_path, profiles_dir=tmp_path)
    project.prepare()
    streams = {"public.arrivals": {"object": '"raw"."crates"', "mode": "full-refresh"}}
    replication = SlingReplication({"source": "PG", "target": "PG", "streams": streams})

    @replication.assets()
    def by_sling(context, sling):
        note_waits(context, tmp_path)
        yield from sling.replicate(context, replication)

    @project.assets()
    def by_dbt(context, dbt):
        note_waits(context, tmp_path)
        yield from dbt.cli(["build"], context)

    sling = SlingResource(connections=[SlingConnection(name="PG", url=postgres.url)])
    resources = {"sling": sling, "dbt": DbtResource(project_dir=project)}
    table = kit.TableAddress("crates", "raw", postgres.database, "postgresql", "127.0.0.1", postgres.port)
    with ThreadPoolExecutor() as pool, kit.locked(tables=[table]):
        running = pool.submit(materialize, [by_sling, by_dbt], resources, executor=rs.Executor.parallel(3))
        wait_until(lambda: running.done() or len(list(tmp_path.glob("*.waits"))) == 2)
        assert postgres.sql("SELECT to_regclass('raw.crates') IS NULL") == [("t",)]
    assert running.result().failed == {}
    assert running.result().log.count(f"Waiting for {table}: another step is writing it.") >= 2
