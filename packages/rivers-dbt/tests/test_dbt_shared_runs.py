"""The steps of `model_assets()` share dbt's commands, and keep their own results."""

import shutil
from datetime import datetime

import pytest
import rivers as rs
from dbt_projects import (
    APPEND,
    BROKEN,
    DBT,
    DUCKDB,
    ONE,
    SLOW,
    TABLE,
    V2,
    built,
    profiles,
    query,
    settings,
    step,
    with_tests,
    write,
)
from dbt_runs import deps, each_dbt, errors, run, tables, value

from rivers_dbt import DbtProject, DbtResource, sources_from

PARALLEL = rs.Executor.parallel(2)
DAILY = rs.PartitionsDefinition.daily(start=datetime(2024, 3, 1))
FILES = {
    "models/rye.sql": ONE,
    "models/spelt.sql": ONE,
    "models/wheat.sql": APPEND + "select 1 as id",
    "models/toast.sql": TABLE + "from {{ ref('rye') }}",
    "models/crackers.sql": TABLE + "from {{ ref('spelt') }}",
    "models/crumbs.sql": TABLE + "from {{ ref('toast') }}",
    "models/properties.yml": with_tests(rye=["unique"], spelt=["not_null"], crackers=["unique"]),
}
ALL = {"rye", "spelt", "wheat", "toast", "crackers", "crumbs"}


def changed(project, files):
    write(project.project_dir, files)
    project.prepare()
    return project


def commands(outcome):
    """The outputs that each dbt command built."""
    found = {}
    for name, metadata in outcome.materialized.items():
        found.setdefault(value(metadata, "dbt/invocation_id"), set()).add(name)
    return sorted(map(sorted, found.values()))


def logs(outcome):
    [record] = outcome.repo.storage.get_runs()
    return {row.step_key: row.logs or "" for row in outcome.repo.storage.get_run_logs(record.run_id)}


@each_dbt
def test_each_level_is_one_command_and_each_step_logs_its_own_model(project, executable):
    outcome = run(project, project.model_assets(), DbtResource(project, executable=executable), executor=PARALLEL)
    assert commands(outcome) == [["crackers", "toast"], ["crumbs"], ["rye", "spelt", "wheat"]], errors(outcome)
    log = logs(outcome)["rye"]
    assert built("main.rye") in log
    assert "PASS unique_rye_id" in log
    assert "main.spelt" not in log
    assert value(outcome.materialized["crackers"], "dbt/tests") == {"unique_crackers_id": "pass"}
    assert {name: outcome.staleness[name] for name in ALL} == dict.fromkeys(ALL, "UpToDate")


@pytest.mark.v1
def test_a_run_parses_the_project_once_and_the_next_run_parses_it_again(project):
    for _ in range(2):
        found = logs(run(project, project.model_assets(), executor=PARALLEL))
        assert ["Found 6 models" in found[name] for name in ("rye", "toast", "crumbs")] == [True, False, False]


def test_a_python_asset_between_two_commands_can_write_the_database(project):
    @rs.Asset(deps=[rs.AssetDef.dep("rye")])
    def butter():
        query(project, "update toast set id = 5")
        return rs.Materialization()

    changed(project, {"models/crumbs.sql": TABLE + "{{ config(meta={'rivers': {'deps': 'butter'}}) }} from toast"})
    query(project, "create table toast as select 1 as id")
    outcome = run(project, [*project.model_assets(select="rye crumbs"), butter], executor=PARALLEL)
    assert query(project, "from crumbs") == [(5,)], errors(outcome)
    assert V2 or "Found 6 models" not in logs(outcome)["crumbs"]


def test_each_command_compiles_its_tests_and_ephemeral_models_afresh(project):
    reads = TABLE + "from {{ ref('stamp') }} -- "
    files = {
        "models/stamp.sql": "{{ config(materialized='ephemeral') }} select '{{ invocation_id }}' as id",
        "models/rye.sql": reads,
        "models/toast.sql": reads + "{{ ref('rye') }}",
        "models/properties.yml": with_tests(stamp=["unique"]),
    }
    outcome = run(project, changed(project, files).model_assets(select="+toast"), executor=PARALLEL)
    assert outcome.log.count("PASS unique_stamp_id") == 2, errors(outcome)
    for name in ("rye", "toast"):
        assert query(project, f"from {name}") == [(value(outcome.materialized[name], "dbt/invocation_id"),)]


@pytest.mark.v1
def test_a_process_that_ran_a_python_model_runs_no_further_command(project):
    spy = "import os\ndef model(dbt, session):\n {}\n return session.sql(f'select {{os.getpid()}} as id')"
    files = {"models/first.py": spy.format("pass"), "models/second.py": spy.format("dbt.ref('first')")}
    assert run(project, changed(project, files).model_assets(select="+second"), executor=PARALLEL).success
    assert query(project, "from first") != query(project, "from second")


FAULTS = {
    "query": {"models/spelt.sql": BROKEN},
    "compilation": {"models/spelt.sql": "{{ exceptions.raise_compiler_error('no_such_table') if execute }} select 1"},
    "ephemeral parent": {
        "models/spelt.sql": "from {{ ref('bran') }}",
        "models/bran.sql": "{{ config(materialized='ephemeral') }} {{ run_query('from no_such_table') }} select 1",
    },
    "schema": {
        "models/spelt.sql": "{{ config(schema='locked') }} select 1 as id",
        "macros/locked.sql": "{% macro duckdb__create_schema(relation) %}"
        "{{ run_query('from no_such_table') if 'locked' in relation.schema }}{% endmacro %}",
    },
    "crash": {
        "models/spelt.sql": None,
        "models/spelt.py": "import os\ndef model(dbt, session):\n print('no_such_table', flush=True)\n os._exit(9)\n"
        " return session",
    },
}


@pytest.mark.parametrize(
    ("fault", "executable"),
    [
        *((fault, None) for fault in FAULTS if fault != "crash"),
        pytest.param("crash", None, marks=pytest.mark.v1),
        pytest.param("query", DBT, marks=pytest.mark.slow),
        pytest.param("crash", DBT, marks=[pytest.mark.slow, pytest.mark.v1]),
    ],
)
def test_one_models_failure_is_no_others(project, fault, executable):
    changed(project, {**FAULTS[fault], "models/wheat.sql": ONE})
    steps = project.model_assets(args=["build", "--fail-fast"])
    outcome = run(project, steps, DbtResource(project, executable=executable), executor=PARALLEL)
    assert set(outcome.materialized) == ALL - {"spelt", "crackers"}, errors(outcome)
    assert set(outcome.failed) == {"spelt", "crackers"}
    assert "no_such_table" in outcome.failed["spelt"]


@pytest.mark.slow
def test_a_model_that_outlasts_the_timeout_does_not_take_the_waiting_ones_with_it(project):
    changed(project, {"models/rye.sql": SLOW})
    steps = project.model_assets(args=["build", "--threads", "1"])
    chosen = ["rye", "spelt", "wheat"]
    outcome = run(project, steps, DbtResource(project, timeout=15), executor=PARALLEL, selection=chosen)
    assert set(outcome.materialized) == {"spelt", "wheat"}, errors(outcome)
    assert "timeout of 15 s" in outcome.failed["rye"]
    assert query(project, "from wheat") == [(1,)]


def test_only_the_step_that_failed_is_retried(project):
    changed(project, {"models/spelt.sql": TABLE + "from sacks"})
    query(
        project, "create sequence tries; create view sacks as select if(nextval('tries') < 2, error('cold'), 1) as id"
    )
    outcome = run(project, project.model_assets(retry=rs.RetryPolicy(max_retries=1)), executor=PARALLEL)
    assert outcome.success, errors(outcome)
    assert ["spelt"] in commands(outcome)
    assert query(project, "from wheat") == [(1,)]


def test_hooks_run_once_for_each_command_and_a_failed_one_fails_the_run(project):
    hook = "insert into {{ var('t', 'ends') }} values ('{{ invocation_id }}')"
    changed(project, {"dbt_project.yml": settings(**{"on-run-end": hook})})
    query(project, "create table ends (id text)")
    assert run(project, project.model_assets(), executor=PARALLEL).success
    assert query(project, "select count(*), count(distinct id) from ends") == [(3, 3)]
    steps = project.model_assets(args=["build", "--vars", "t: no_such_table"])
    outcome = run(project, steps, executor=PARALLEL, selection=["rye", "spelt"])
    assert (outcome.success, set(outcome.materialized)) == (False, {"rye", "spelt"})
    assert "no_such_table" in outcome.everything


@each_dbt
def test_slim_ci_builds_what_was_modified_with_a_step_for_each_model(project, executable):
    assert run(project, step(project, ["run"])).success
    shutil.copytree(project.manifest_path.parent, project.project_dir / "production")
    files = {
        "models/toast.sql": TABLE + "select id + 1 as id from {{ ref('rye') }}",
        "models/properties.yml": with_tests(rye=["unique"], spelt=["not_null"], crackers=["unique", "not_null"]),
        "profiles.yml": profiles(dev={**DUCKDB, "schema": "trial"}),
    }
    steps = changed(project, files).model_assets(
        args=["build", "-s", "state:modified+", "--defer", "--state", "production"]
    )
    outcome = run(project, steps, DbtResource(project, executable=executable), executor=PARALLEL)
    assert outcome.success, errors(outcome)
    assert (set(outcome.materialized), set(outcome.observed)) == ({"toast", "crumbs"}, ALL - {"toast", "crumbs"})
    assert query(project, "from trial.crumbs") == [(2,)]
    assert "PASS not_null_crackers_id" in outcome.log
    assert "unique_crackers_id" not in outcome.log
    with pytest.raises(ValueError, match="--favor-state"):
        project.model_assets(args=["build", "-s", "state:modified+", "--defer", "--favor-state"])


def test_a_runs_config_can_ask_one_step_for_a_full_refresh(project):
    steps = changed(project, {"models/spelt.sql": APPEND + "select 1 as id"}).model_assets()
    for config in (None, {"assets": {"wheat": {"config": {"full_refresh": True}}}}):
        outcome = run(project, steps, selection=["spelt", "wheat"], config=config, executor=PARALLEL)
    assert (query(project, "from wheat"), query(project, "from spelt")) == ([(1,)], [(1,), (1,)]), errors(outcome)
    outcome = run(
        project, steps, selection=["wheat"], config={"assets": {"wheat": {"config": {"full_refreshh": True}}}}
    )
    assert "full_refreshh" in outcome.failed["wheat"]


@pytest.mark.parametrize("form", ["model_assets", "assets"])
def test_a_model_without_partitions_reads_all_those_of_a_daily_one(project, form):
    daily = project.model_assets(select="rye", partitions_def=DAILY)
    rollup = (
        project.model_assets(select="toast crumbs")
        if form == "model_assets"
        else [step(project, select="toast crumbs")]
    )
    assert run(project, [*daily, *rollup], selection=["rye"], partition="2024-03-01").success
    assert set(run(project, [*daily, *rollup], selection=["toast", "crumbs"]).materialized) == {"toast", "crumbs"}


def test_an_asset_def_fn_can_give_partitions_and_mappings(project):
    yesterday = rs.AssetDef.dep("rye", rs.PartitionMapping.time_window(offset=-1))
    fields = {"rye": {"partitions_def": DAILY}, "toast": {"partitions_def": DAILY, "deps": [yesterday]}}
    project = DbtProject(project.project_dir, asset_def_fn=lambda node: node.output_def(**fields.get(node.name, {})))
    changed(project, {"models/rye.sql": TABLE + "select 1 as id from range(2)"})
    storage = run(project, project.model_assets(), selection=["rye"], partition="2024-03-01").repo.storage
    error = run(project, project.model_assets(), selection=["toast"], partition="2024-03-02", storage=storage).failed
    assert "rye, partition 2024-03-01" in error["toast"]
    assert "toast" not in tables(project)


def test_a_model_without_partitions_reads_all_those_of_its_sources_loader(project):
    source = {"sources": [{"name": "mill", "schema": "main", "tables": [{"name": "sacks"}]}]}
    changed(project, {"models/mill.yml": source, "models/rye.sql": ONE + " -- {{ source('mill', 'sacks') }}"})
    where = {"table/schema": "main", "table/name": "sacks"}
    load = rs.Asset(name="load", partitions_def=DAILY, metadata=where)(lambda: rs.Materialization())
    steps = DbtProject(project.project_dir, source_asset_fn=sources_from(load)).model_assets()
    outcome = run(project, [load, *steps], selection=["rye"])
    assert (outcome.success, deps(outcome)["rye"]) == (True, {"load"})
