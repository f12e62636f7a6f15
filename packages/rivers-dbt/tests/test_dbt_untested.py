"""A table that was built, and whose tests did not get to run, is not read."""

import concurrent.futures
import contextlib
import sys
from pathlib import Path

import psutil
import pytest
from dbt_projects import ONE, TABLE, profiles, project_of, step, with_tests
from dbt_runs import errors, publisher, run
from rivers.testing import embedded_storage, memory_storage

import rivers_integration_kit as kit
from rivers_dbt import DbtResource
from rivers_integration_kit.testing import still_running, wait_until

pytestmark = pytest.mark.slow

FILES = {
    "models/flour.sql": ONE,
    "models/dough.sql": TABLE + "select * from {{ ref('flour') }}",
    "models/loaves.sql": TABLE + "select * from {{ ref('dough') }}",
    "models/sacks.sql": TABLE + "select * from {{ ref('flour') }}",
    "models/properties.yml": with_tests(flour=["unique"], dough=["unique"]),
    "tests/risen.sql": "select * from {{ ref('dough') }} where not public.is_let_through()",
}
TURNSTILE = """
    create table public.closed (id int); insert into public.closed values (1);
    create function public.is_let_through() returns bool language plpgsql as $$ begin
        while exists (select from public.closed) loop perform pg_sleep(0.02); end loop;
        return true;
    end $$
"""
WAITING = "from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'"


@pytest.fixture
def database(shared_postgres):
    """Here the test `risen` waits until `closed` is empty."""
    database = shared_postgres.new_database()
    database.sql(TURNSTILE)
    yield database
    database.sql("delete from closed")


@pytest.fixture
def project(tmp_path, database):
    login = {key: getattr(database, key) for key in ("host", "port", "user", "password")}
    login |= {"type": "postgres", "dbname": database.database, "schema": "shop", "threads": 2}
    return project_of(tmp_path, {**FILES, "profiles.yml": profiles(dev=login)})


@pytest.mark.parametrize("form", ["model_assets", "assets"])
def test_after_a_kill_the_gate_is_closed_until_all_its_tests_have_passed(project, database, form):
    program = psutil.Popen([sys.executable, Path(__file__).with_name("dbt_killed_run.py"), project.project_dir, form])
    try:
        wait_until(lambda: database.sql(f"select 1 {WAITING}") or program.poll() is not None, 180)
        children = program.children(recursive=True)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            program.kill()
        program.wait()
    wait_until(lambda: not still_running(children))
    database.sql("delete from closed")
    storage = embedded_storage(str(project.project_dir / "storage"))

    def bakery(*selection, args=("build",)):
        return run(project, project.model_assets(args=args), selection=list(selection), storage=storage)

    outcome = bakery("loaves", "sacks")
    assert "- dough, since run" in outcome.failed["loaves"]
    assert "its tests may not have run" in outcome.failed["loaves"]
    assert form == "assets" or set(outcome.materialized) == {"sacks"}  # one step records its lead last
    assert bakery("flour", "dough", args=["test", "--select", "unique_flour_id", "unique_dough_id"]).success
    assert "bad data" in bakery("loaves").failed["loaves"]
    assert bakery("dough", args=["test"]).success
    assert bakery("loaves").success


def test_a_stop_between_the_build_and_its_tests_closes_the_gate(project, database):
    @project.assets(select="flour dough")
    def models(context, dbt: DbtResource):
        for result in dbt.cli(["build"], context):
            wait_until(lambda: database.sql(f"select 1 {WAITING}"), 180)
            yield result
            break

    assets = [models, *project.model_assets(select="loaves")]
    stopped = run(project, assets, selection=["flour", "dough"])
    assert (
        "dough, since run" in run(project, assets, selection=["loaves"], storage=stopped.repo.storage).failed["loaves"]
    )


@pytest.mark.v1
def test_a_crash_of_dbt_during_a_test_stops_every_reader(project, database, monkeypatch):
    def crash():
        wait_until(lambda: database.sql(f"select 1 {WAITING}"), 180)
        psutil.Process(started[-1].pid).kill()

    started, spawn = [], kit.spawn_command
    monkeypatch.setenv("RIVERS_DBT_SERVER_IDLE", "0")
    monkeypatch.setattr(kit, "spawn_command", lambda process: started.append(spawn(process)) or started[-1])
    assets = [step(project, exclude="loaves"), *project.model_assets(select="loaves"), publisher("report", "dough")]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(crash)
        outcome = run(project, assets, selection=["flour", "dough", "report"])
    assert "Skipped" in outcome.failed["report"]
    assert (
        "dough, since run" in run(project, assets, selection=["loaves"], storage=outcome.repo.storage).failed["loaves"]
    )


def test_a_build_that_is_still_being_tested_stops_no_other_run(project, database):
    storage, assets = memory_storage(), project.model_assets()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(run, project, assets, selection=["flour", "dough"], storage=storage)
        try:
            wait_until(lambda: database.sql(f"select 1 {WAITING}") or first.done(), 180)
            second = run(project, project.model_assets(), selection=["loaves"], storage=storage)
        finally:
            database.sql("delete from closed")
    assert second.success, errors(second)
    assert first.result().success
