"""dbt-postgres, on a real server."""

import concurrent.futures
import contextlib
import signal
import subprocess
import sys
from datetime import datetime

import psutil
import pytest
import rivers as rs
from dbt_projects import HAS_FUNCTIONS, ONE, TABLE, V2, profiles, settings, step, unparsed, with_tests, write
from dbt_runs import errors, run, value
from rivers.testing import memory_storage

from rivers_dbt import DbtResource
from rivers_integration_kit.testing import still_running, wait_until

WRONG = "s3cr-t.x!" if V2 else "s3cr@t/x!"  # v2 would take what follows the @ for the host


def on_postgres(folder, postgres, files, **changes):
    target = {"type": "postgres", "host": postgres.host, "port": postgres.port, "dbname": postgres.database}
    target |= {"user": postgres.user, "password": postgres.password, "schema": "shop", "threads": 2, "retries": 0}
    project = unparsed(folder, {"profiles.yml": profiles(dev=target | changes), **files})
    project.prepare()
    return project


def apart(project, *selections):
    """Definitions whose steps share no command. Each selection also holds the functions."""
    return [
        each for words in selections for each in project.model_assets(select=" ".join(f"+{w}" for w in words.split()))
    ]


def test_a_build_records_columns_and_rows_and_holds_back_what_fails_its_test(tmp_path, postgres, executor):
    files = {
        "seeds/flour.csv": "id\n1\n2\n",
        "models/Loaves.sql": TABLE + 'select id, 1.5::numeric(4, 2) as "Kilos" from {{ ref("flour") }}',
        "models/burnt.sql": "select null::int as id",
        "models/properties.yml": with_tests(Loaves=["unique"], burnt=["not_null"]),
    }
    project = on_postgres(tmp_path, postgres, files)
    outcome = run(project, step(project, gate="never"), DbtResource(project, row_count=True), executor=executor)
    assert set(outcome.materialized) == {"flour", "Loaves"}
    assert "failed with 1 failing row" in outcome.failed["burnt"]
    loaves = outcome.materialized["Loaves"]
    assert value(loaves, "rivers/schema") == {
        "id": {"type": "bigint" if V2 else "integer"},
        "Kilos": {"type": "numeric(4,2)"},
    }
    assert value(loaves, "dbt/row_count") == 2
    assert "dbt/rows_affected" not in loaves if V2 else value(loaves, "dbt/rows_affected") == 2
    assert postgres.sql('select id from shop."Loaves"') == [("1",), ("2",)]
    assert "duckdb/table" not in step(project).output_defs[0].metadata


@pytest.mark.v1
def test_a_materialized_view_that_dbt_leaves_alone_is_only_observed(tmp_path, postgres):
    view = "{{ config(materialized='materialized_view', on_configuration_change='continue', indexes=%s) }}"
    view += "select id from stock"
    postgres.sql("create table stock as select 1 as id")
    project = on_postgres(tmp_path, postgres, {"models/shelf.sql": view.replace("%s", "[]")})
    assert set(run(project, step(project)).materialized) == {"shelf"}
    postgres.sql("update stock set id = 2")
    write(tmp_path, {"models/shelf.sql": view.replace("%s", "[{'columns': ['id']}]")})
    outcome = run(project, step(project))
    assert postgres.sql("select id from shop.shelf") == [("1",)]
    assert (outcome.success, outcome.materialized) == (True, {}), errors(outcome)
    assert "on_configuration_change" in value(outcome.observed["shelf"], "reason")


@pytest.mark.v1
def test_a_catalog_query_that_fails_does_not_fail_the_build(tmp_path, postgres):
    denied = "{% macro postgres__get_catalog_relations(a, b) %}{{ exceptions.raise_compiler_error('denied') }}"
    project = on_postgres(tmp_path, postgres, {"models/rye.sql": ONE, "macros/catalog.sql": denied + "{% endmacro %}"})
    outcome = run(project, step(project))
    assert outcome.success, errors(outcome)
    assert "rivers/schema" not in outcome.materialized["rye"]
    assert "denied" in outcome.log


def test_parallel_steps_can_all_start_on_a_schema_that_is_not_there_yet(tmp_path, postgres):
    # Holds the transaction open, so that the steps overlap as they do now and then by chance.
    slow = """{% macro postgres__create_schema(relation) %}{% call statement('create_schema') %}
        create schema if not exists {{ relation.without_identifier().include(database=False) }}; select pg_sleep(2)
    {% endcall %}{% endmacro %}"""
    project = on_postgres(tmp_path, postgres, {"models/rye.sql": ONE, "models/spelt.sql": ONE, "macros/slow.sql": slow})
    outcome = run(project, apart(project, "rye", "spelt"), executor=rs.Executor.parallel(3))
    assert outcome.success, errors(outcome)


@pytest.mark.parametrize("shared", ["function", "hook"])
def test_commands_do_not_collide_on_a_function_or_a_hook(tmp_path, postgres, shared):
    # The sleeps hold each transaction open, so that two commands would overlap as they do now and then by chance.
    call = "{{ function('twice') }}(1)" if shared == "function" and HAS_FUNCTIONS else "2"
    files = {f"models/{name}.sql": TABLE + f"select {call} as id" for name in ("rye", "spelt", "wheat")}
    if call == "2":
        files["dbt_project.yml"] = settings(
            **{"on-run-end": "grant usage on schema shop to public; select pg_sleep(1)"}
        )
    else:
        twice = {"name": "twice", "arguments": [{"name": "x", "data_type": "int"}], "returns": {"data_type": "int"}}
        files |= {"functions/twice.sql": "select x * 2", "functions/twice.yml": {"functions": [twice]}}
    postgres.sql(
        "create schema shop; create function slow() returns event_trigger language plpgsql as "
        "$$ begin perform pg_sleep(1); end $$; "
        "create event trigger slow on ddl_command_end when tag in ('CREATE FUNCTION') execute function slow()"
    )
    project = on_postgres(tmp_path, postgres, files)
    outcome = run(project, apart(project, "rye spelt", "wheat"), executor=rs.Executor.parallel(3))
    assert outcome.success, errors(outcome)
    assert "Waiting for" in outcome.log
    assert postgres.sql("select id from shop.wheat") == [("2",)]


@pytest.mark.v1
def test_an_incremental_model_keeps_its_data_version_only_if_it_touches_no_row(tmp_path, postgres):
    postgres.sql("create table stock as select 1 as id")
    model = "{{ config(materialized='incremental', unique_key='id') }} select id from stock"
    project, storage = on_postgres(tmp_path, postgres, {"models/shelf.sql": model}), memory_storage()

    def version(*flags):
        assert run(project, project.model_assets(args=["run", *flags]), storage=storage).success
        return storage.get_asset_record("shelf").last_data_version

    first, second = version(), version()
    postgres.sql("delete from stock")
    assert first != second == version() != version("--full-refresh")


def test_two_partitions_of_one_model_at_once_both_arrive(tmp_path, postgres):
    model = "{{ config(materialized='incremental') }}"
    model += "select '{{ env_var('RIVERS_PARTITION_KEY') }}' as day from pg_sleep(1)"
    project = on_postgres(tmp_path, postgres, {"models/sales.sql": model})
    asset = step(project, partitions_def=rs.PartitionsDefinition.daily(start=datetime(2024, 3, 1)))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda day: run(project, asset, partition=day), ["2024-03-01", "2024-03-02"]))
    assert [errors(outcome) for outcome in outcomes] == ["", ""]
    assert postgres.sql("select day from shop.sales order by 1") == [("2024-03-01",), ("2024-03-02",)]


def test_leaving_the_loop_cancels_the_query_on_the_server(tmp_path, postgres):
    project = on_postgres(tmp_path, postgres, {"models/first.sql": ONE})
    write(tmp_path, {"models/endless.sql": TABLE + "select 1 as id from {{ ref('first') }}, pg_sleep(600)"})
    project.prepare()

    def sleepers():
        return postgres.sql(
            "select pid from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
        )

    @project.assets()
    def models(context, dbt: DbtResource):
        with contextlib.closing(iter(dbt.cli(["build"], context))) as results:
            yield next(results)
            wait_until(sleepers)

    assert set(run(project, models).materialized) == {"first"}
    wait_until(lambda: not sleepers())


def test_ctrl_c_during_a_later_shared_command_cancels_its_query(tmp_path, postgres):
    endless = TABLE + "select 1 as id from {{ ref('first') }}, pg_sleep(600)"
    on_postgres(tmp_path, postgres, {"models/first.sql": ONE, "models/endless.sql": endless})
    program = (
        "import rivers as rs; from rivers_dbt import DbtProject, DbtResource; project = DbtProject('.')\n"
        "rs.CodeRepository(project.model_assets(), resources={'dbt': DbtResource(project)}).materialize()"
    )
    sleepers = "select pid from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: postgres.sql(sleepers))
            family = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)
            wait_until(lambda: not postgres.sql(sleepers))
            process.wait(60)
            wait_until(lambda: not still_running(family))
        finally:
            process.kill()


def test_a_wrong_password_is_not_shown(tmp_path, postgres):
    # The server repeats the user's name, which makes it a way to see the password echoed.
    project = on_postgres(tmp_path, postgres, {"models/rye.sql": ONE}, password=WRONG, user=WRONG)
    outcome = run(project, step(project, ["build", "--debug"]))
    assert 'password authentication failed for user "***"' in errors(outcome)
    assert "s3cr" not in outcome.everything


def test_check_says_whether_dbt_can_connect_and_shows_no_password(tmp_path, postgres):
    assert [each.ok for each in DbtResource(on_postgres(tmp_path, postgres, {})).check()] == [True]
    project = on_postgres(tmp_path, postgres, {}, password=WRONG, user=WRONG)
    [finding] = DbtResource(project).check()
    assert not finding.ok
    assert 'password authentication failed for user "***"' in finding.detail
    assert "s3cr" not in repr(finding)
