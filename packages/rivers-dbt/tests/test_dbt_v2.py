"""What differs on dbt v2. The other modules run on it too, where it is installed."""

import contextlib
import os
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
import rivers as rs
from dbt_projects import APPEND, BROKEN, DBT, ONE, SLOW, TABLE, project_of, query, settings, step, with_tests, write
from dbt_runs import errors, publisher, run, tables, v2_processes, value
from test_dbt_postgres import on_postgres

import rivers_dbt
from rivers_dbt import DbtError, DbtProject, DbtResource
from rivers_integration_kit.testing import still_running, wait_until

pytestmark = pytest.mark.v2

RETRY = rs.RetryPolicy(max_retries=1)
NULL = TABLE + "select null::int as id"
# It leaves a file as it begins, and then never ends.
ENDLESS = """{{ config(pre_hook="copy (select 1) to 'began.csv'") }}""" + SLOW + " -- {{ ref('a_lead') }}"
FILES = {
    "models/a_lead.sql": APPEND + "select 1 as id",
    "models/burnt.sql": NULL,
    "models/toast.sql": "from {{ ref('burnt') }}",
    "models/properties.yml": with_tests(burnt=["not_null"]),
}


def wrapper(folder, script):
    """A program that is not in any environment, as a wrapper for a container would be."""
    write(folder, {"my-dbt": f"#!/bin/bash\nset -o pipefail\n{script.replace('DBT', DBT)}\n"})
    (folder / "my-dbt").chmod(0o755)
    return str(folder / "my-dbt")


def dbt_of(project, parent=None):
    """The one that builds comes first. Another waits to fetch the columns."""
    wait_until((project.project_dir / "began.csv").exists)
    found = v2_processes(project, parent)
    assert found
    return sorted(found, key=lambda each: "build" not in found[each])


def test_a_program_elsewhere_is_known_for_v2_by_what_it_says(project, tmp_path, monkeypatch):
    program = wrapper(tmp_path, 'exec DBT "$@"')
    elsewhere = DbtProject(project.project_dir, executable=program)
    elsewhere.prepare()
    outcome = run(elsewhere, elsewhere.model_assets(select="a_lead +toast"))
    assert set(outcome.materialized) == {"a_lead"}
    assert list(value(outcome.materialized["a_lead"], "rivers/schema")) == ["id"]
    assert "not_null_burnt_id on burnt failed with 1 failing row" in outcome.failed["burnt"]
    monkeypatch.setenv("DBT_EXECUTABLE", program)
    assert any(each.detail.startswith("v2 (dbt") for each in rivers_dbt.doctor())


@pytest.mark.parametrize("lost", ["ShowResult", "ListItemOutput", "NodeProcessed"])
def test_a_model_whose_test_failed_is_not_recorded_whichever_events_are_lost(project, tmp_path, lost):
    resource = DbtResource(project, executable=wrapper(tmp_path, f'DBT "$@" | grep -v "\\.{lost}\\""'))
    outcome = run(project, [step(project), publisher("report", "burnt")], resource)
    assert "not_null_burnt_id on burnt failed" in outcome.failed["burnt"]
    assert "Skipped" in outcome.failed["report"]


def test_with_no_plan_and_no_manifest_nothing_is_recorded(project, tmp_path):
    script = 'DBT "${@/--write-json/--no-write-json}" | grep -v ShowResult'
    outcome = run(project, step(project), DbtResource(project, executable=wrapper(tmp_path, script)))
    assert (outcome.materialized, query(project, "from a_lead")) == ({}, [(1,)])
    assert "Cannot tell whether this has passed its tests with dbt-core 2." in outcome.failed["a_lead"]


def test_a_test_that_is_newer_than_the_manifest_or_now_reads_another_model_holds_that_one_back(project):
    write(project.project_dir, {"tests/empty.sql": "from {{ ref('burnt') }} limit 0", "models/burnt.sql": ONE})
    project.prepare()
    asset = step(project, gate="never")
    write(
        project.project_dir, {"tests/empty.sql": "from {{ ref('a_lead') }}", "tests/new.sql": "from {{ ref('toast') }}"}
    )
    outcome = run(project, asset)
    assert set(outcome.materialized) == {"burnt"}
    assert "the test empty on a_lead failed" in outcome.failed["a_lead"]
    assert "the test new on toast failed" in outcome.failed["toast"]


def test_an_error_before_any_node_is_the_reason_and_spoils_nothing(project):
    write(project.project_dir, {"dbt_project.yml": settings(**{"on-run-start": BROKEN})})
    outcome = run(project, [step(project), publisher("report", "burnt")])
    assert (outcome.materialized.keys() - {"report"}, tables(project)) == (set(), set())
    assert "no_such_table" in outcome.failed["burnt"]
    assert "bad data" not in errors(outcome)


def test_a_failed_unit_test_keeps_its_model_from_being_built(project):
    given = [{"input": "ref('a_lead')", "rows": [{"id": 1}]}]
    unit = {"name": "doubles", "model": "twice", "given": given, "expect": {"rows": [{"id": 3}]}}
    files = {"models/twice.sql": "select id * 2 as id from {{ ref('a_lead') }}", "models/u.yml": {"unit_tests": [unit]}}
    write(project.project_dir, files)
    project.prepare()
    outcome = run(project, step(project, select="+twice", gate="never"))
    assert set(outcome.materialized) == tables(project) == {"a_lead"}
    assert "the test doubles on twice" in outcome.failed["twice"]
    assert "upstream" not in outcome.failed["twice"]


def test_a_microbatch_model_takes_its_partition_and_is_bad_data_when_half_built(tmp_path):
    batches = """
        {{ config(materialized='incremental', incremental_strategy='microbatch', concurrent_batches=false) }}
        {{ config(event_time='day', batch_size='day', begin='2024-03-01') }}
        select day, {{ 'no_such_column' if model.batch and model.batch.id == '20240303' else 1 }} as n
        from {{ ref('sales') }}
    """
    sales = TABLE + "{{ config(event_time='day') }} select timestamp '2024-03-01' + to_days(range) as day from range(3)"
    project = project_of(tmp_path, {"models/daily.sql": batches, "models/sales.sql": sales})
    daily = step(project, partitions_def=rs.PartitionsDefinition.daily(start=datetime(2024, 3, 1)))
    outcome = run(project, daily, partition="2024-03-02")
    assert list(value(outcome.materialized["daily"], "rivers/schema")) == ["day", "n"], errors(outcome)
    assert query(project, "select day from daily") == [(datetime(2024, 3, 2),)]
    window = ["--event-time-start", "2024-03-01", "--event-time-end", "2024-03-04"]
    outcome = run(project, [step(project, ["build", *window]), publisher("report", "daily")])
    assert "no_such_column" in outcome.failed["daily"]
    assert "Skipped" in outcome.failed["report"]


def test_a_timeout_keeps_what_was_built_and_a_failed_test_still_closes_the_gate(project):
    write(project.project_dir, {"models/endless.sql": ENDLESS})
    project.prepare()
    outcome = run(project, [step(project), publisher("report", "burnt")], DbtResource(project, idle_timeout=8))
    assert "not_null_burnt_id on burnt failed" in outcome.failed["burnt"]
    assert "Skipped" in outcome.failed["report"]
    outcome = run(project, step(project, gate="never"), DbtResource(project, idle_timeout=8))
    assert list(value(outcome.materialized["a_lead"], "rivers/schema")) == ["id"]
    assert "idle_timeout of 8 s" in outcome.failed["endless"]
    assert "START model main.endless" in outcome.failed["endless"]


def test_a_model_that_was_appending_when_dbt_was_killed_is_not_retried(project):
    write(project.project_dir, {"models/endless.sql": ENDLESS.replace("'table'", "'incremental'")})
    project.prepare()

    @project.assets(select="+endless", retry=RETRY, gate="never")
    def models(context, dbt: DbtResource):
        for result in dbt.cli(["build"], context):
            yield result
            dbt_of(project)[0].kill()

    outcome = run(project, models, DbtResource(project, column_schema=False))
    assert set(outcome.materialized) == {"a_lead"}
    assert "Not retrying: another attempt could write the rows of endless twice." in outcome.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_dbt_ends_with_the_steps_process(project, number):
    folder = project.project_dir
    write(folder, {"models/endless.sql": ENDLESS})
    project.prepare()
    command = [sys.executable, Path(__file__).with_name("dbt_step.py"), folder, "in_process"]
    program = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        processes = dbt_of(project, program.pid)
        os.kill(int((folder / "step.pid").read_text()), number)
        wait_until(lambda: not still_running(processes), 40)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
        program.wait()
    assert run(project, step(project), selection=["a_lead"]).success


def test_a_secret_reaches_dbt_but_no_record(project, executor):
    read = "{{ env_var('MILL_TOKEN', '') }}"
    files = {"models/a_lead.sql": TABLE + f"select '{read}' as a", "models/burnt.sql": TABLE + f"select '{read}'::int"}
    write(project.project_dir, files)
    project.prepare()
    resource = DbtResource(project, env={"MILL_TOKEN": "s3cr@t/x!"})
    outcome = run(project, step(project, ["build", "--debug"], gate="never"), resource, executor=executor)
    assert query(project, "from a_lead") == [("s3cr@t/x!",)]
    assert "Could not convert string '***" in outcome.failed["burnt"]
    assert "select '***' as a" in outcome.materialized["a_lead"]["dbt/compiled_sql"]
    assert "s3cr" not in outcome.everything


def test_no_part_of_a_password_shows_where_dbt_takes_it_for_an_address(tmp_path, postgres):
    project = on_postgres(tmp_path, postgres, {"models/rye.sql": ONE}, password="x@127.0.0.1:1/?s3cret=1&")
    with pytest.raises(DbtError, match=r'parameter: "\*\*\*"') as raised:
        DbtResource(project).cli(["run"]).wait()
    assert "s3cret" not in str(raised.value)


def test_a_model_of_a_package_has_its_compiled_sql(project):
    package = {"dbt_packages/mill/dbt_project.yml": {"name": "mill"}, "dbt_packages/mill/models/flour.sql": ONE}
    write(project.project_dir, package)
    project.prepare()
    outcome = run(project, step(project), selection=["flour"])
    assert value(outcome.materialized["flour"], "dbt/compiled_sql").strip() == "select 1 as id"


def test_any_adapter_can_be_asked_for_the_columns_of_each_table(project, monkeypatch):
    monkeypatch.setattr("rivers_dbt.run.descriptions._CATALOGS", {})
    monkeypatch.setenv("RIVERS_DBT_SERVER_IDLE", "0")  # or DuckDB's catalog query would be started early
    write(project.project_dir, {"models/a_lead.sql": "{{ config(alias='a %} b') }} select 1.5::decimal(4, 2) as kilos"})
    project.prepare()
    outcome = run(project, step(project), selection=["a_lead"])
    assert outcome.failed == {}
    assert value(outcome.materialized["a_lead"], "rivers/schema") == {"kilos": {"type": "DECIMAL(4,2)"}}


def test_freshness_minds_a_filter_a_query_and_an_empty_table(project):
    def source(name, **config):
        limits = {"warn_after": {"count": 1, "period": "hour"}, "error_after": {"count": 2, "period": "day"}}
        return {
            "name": name,
            "identifier": "sales",
            "config": config | {"freshness": limits | config.get("freshness", {})},
        }

    listed = [
        source("all", loaded_at_field="sold"),
        source("old", loaded_at_field="sold", freshness={"filter": "id = 1"}),
        source("none", loaded_at_field="sold", freshness={"filter": "id = 0"}),
        source("asked", loaded_at_query="select min(sold) from {{ this }}"),
    ]
    write(project.project_dir, {"models/till.yml": {"sources": [{"name": "till", "schema": "main", "tables": listed}]}})
    query(project, "create table sales as from values (1, now() - interval 1 day), (2, now()) as given(id, sold)")
    invocation = DbtResource(project).cli(["source", "freshness"])
    with pytest.raises(DbtError, match="exit code 1"):
        invocation.wait()
    statuses = {result.name: result.status for result in invocation.results}
    assert statuses == {"all": "pass", "old": "warn", "none": "error", "asked": "warn"}


def test_only_the_program_itself_gets_a_target_path_in_memory(project, tmp_path, monkeypatch):
    (memory := tmp_path / "memory").mkdir()
    monkeypatch.setattr("rivers_integration_kit.process.temporary_files._MEMORY", str(memory))
    monkeypatch.setattr("rivers_integration_kit.process.temporary_files._ROOM", 0)
    monkeypatch.delenv("TMPDIR", raising=False)
    for executable, is_used in ((wrapper(tmp_path, 'exec DBT "$@"'), False), (DBT, True)):
        before = memory.stat().st_mtime_ns
        resource = DbtResource(project, executable=executable, column_schema=False)
        outcome = run(project, step(project, select="a_lead"), resource)
        assert "select 1 as id" in value(outcome.materialized["a_lead"], "dbt/compiled_sql")
        assert (memory.stat().st_mtime_ns != before, list(memory.iterdir())) == (is_used, [])
