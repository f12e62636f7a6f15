"""What a project says in YAML alone: schedules, partitions, names from Dagster, and exposures."""

from datetime import datetime

import pytest
import rivers as rs
from dbt_projects import TABLE, outputs, project_of, query, step
from dbt_runs import deps, errors, publisher, run, value
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_dbt import DbtNode
from rivers_integration_kit.testing import wait_until

SEEN = """select '{{ env_var("RIVERS_PARTITION_START", "none") }}' as first,
    '{{ env_var("RIVERS_PARTITION_END", "none") }}' as after"""
FILES = {
    "models/sales.sql": TABLE + SEEN + " -- {{ source('till', 'rolls') }}",
    "models/weeks.sql": TABLE + SEEN,
    "models/earlier.sql": "select * from {{ ref('sales') }}",
    "models/months.sql": TABLE + SEEN + " -- {{ ref('sales') }}",
    "models/total.sql": "select 1 as id -- {{ ref('sales') }}",
    "models/prices.sql": TABLE + SEEN,
    "models/inline.sql": "{{ config(materialized='ephemeral') }} select * from {{ ref('prices') }}",
    "models/properties.yml": """
sources:
  - name: till
    tables: [{name: rolls, config: {meta: {dagster: {asset_key: [till, export]}}}}]
models:
  - name: sales
    config: {meta: {rivers: {automation: 0 6 * * *, partitions: {type: daily, start: 2024-03-01}}}}
  - {name: earlier, config: {meta: {rivers: {partitions: {type: daily, start: "2024-01-01"}}}}}
  - {name: weeks, config: {meta: {rivers: {partitions: {type: weekly, start: "2024-03-04"}}}}}
  - {name: months, config: {meta: {rivers: {partitions: {type: monthly, start: "2024-03-01"}}}}}
  - name: total
    config: {meta: {rivers: {automation: eager, group: books}, dagster: {group: old, asset_key: [shop, total]}}}
  - name: prices
    config: {meta: {dagster: {group: shelf, auto_materialize_policy: {type: eager}}}}
    columns: [{name: first, data_tests: [not_null]}]
exposures:
  - {name: board, type: dashboard, owner: {name: Front desk}, depends_on: ["ref('inline')"]}
  - {name: months, type: analysis, owner: {name: Office}, depends_on: ["ref('months')", "source('till', 'rolls')"]}
""",
}


def everything(project, **options):
    return [*project.source_assets(), *project.model_assets(**options)]


def test_one_call_serves_models_with_different_partitions(project):
    assets = everything(project)
    outcome = run(project, assets, selection=["sales", "weeks"], partition="2024-03-04")
    assert set(outcome.materialized) == {"sales", "weeks"}, errors(outcome)
    assert query(project, "from sales") == [("2024-03-04 00:00:00", "2024-03-05 00:00:00")]
    assert query(project, "from weeks") == [("2024-03-04 00:00:00", "2024-03-11 00:00:00")]
    assert run(project, assets, selection=["prices"]).success
    assert run(project, assets, selection=["months"], partition="2024-03").success
    assert query(project, "from months") == [("2024-03-01 00:00:00", "2024-04-01 00:00:00")]


def test_a_models_yaml_wins_over_the_options_of_the_definition(project):
    default, hourly = rs.AutomationCondition.on_missing(), rs.PartitionsDefinition.hourly(datetime(2024, 3, 1))
    steps = {each.name: each for each in project.model_assets(automation_condition=default, partitions_def=hourly)}
    said = {name: repr(each.automation_condition) for name, each in steps.items()}
    assert (said["shop_total"], said["prices"]) == (repr(rs.AutomationCondition.eager()), repr(default))
    assert "0 6 * * *" in said["sales"]
    assert [steps[name].partitions_def.fmt for name in ("months", "prices")] == ["%Y-%m", hourly.fmt]


def test_one_step_cannot_have_two_schedules(project):
    with pytest.raises(ValueError, match=r"differ in meta\.rivers\.automation.*model_assets"):
        step(project)


def test_names_and_groups_come_from_dagsters_meta_when_ours_has_none(project):
    steps = project.model_assets()
    found = {name: output for each in steps for name, output in outputs(each).items()}
    assert (found["shop_total"].group, found["prices"].group) == ("books", "shelf")
    outcome = run(project, [*steps, publisher("till_export")], selection=["till_export"])
    assert deps(outcome)["sales"] == {"till_export"}


@pytest.mark.parametrize(
    ("meta", "said"),
    [
        ({"automation": "daily"}, "automation: .*`eager`, or a cron line"),
        ({"partitions": "daily"}, r"Write partitions as \{type: daily"),
        ({"partitions": {"type": "daily"}}, "partitions.start: Field required"),
        ({"partitions": {"type": "yearly", "start": 2024}}, "partitions.start: .*not a number"),
        ({"partitions": {"type": "daily", "start": "2024-03-01", "end": "20240401"}}, "partitions.end: .*not a number"),
    ],
)
def test_wrong_yaml_is_named(meta, said):
    props = {"unique_id": "model.bakery.rye", "config": {"meta": {"rivers": meta}}}
    with pytest.raises(ValueError, match=f"meta.rivers of model.bakery.rye is not valid.*{said}"):
        DbtNode(unique_id="model.bakery.rye", name="rye", resource_type="model", props=props).output_def()


@pytest.mark.slow
def test_an_exposure_is_downstream_of_its_tables_and_fails_on_their_bad_data(project):
    assets, storage = [*everything(project), *project.exposure_assets()], memory_storage()
    alone = run(project, assets, selection=["board"], storage=storage)
    assert value(alone.materialized["board"], "reason").startswith("nothing was written or refreshed")
    assert alone.staleness["board"] == "Stale"  # its table was never built
    outcome = run(project, assets, selection=["prices", "board"], storage=storage)
    assert set(outcome.materialized) == {"prices", "board"}, errors(outcome)
    assert outcome.staleness["board"] == "UpToDate"
    assert (deps(outcome)["board"], deps(outcome)["months_exposure"]) == ({"prices"}, {"months", "till_export"})
    assert outputs(assets[-2])["board"].metadata["table/owner"] == "Front desk"
    query(project, "update prices set first = null")
    assert not run(project, assets, selection=["prices"], action="test", storage=storage).success
    assert "bad data" in run(project, assets, selection=["board"], storage=storage).failed["board"]


@pytest.mark.slow
def test_a_cron_line_builds_a_model_whose_seed_is_never_loaded_again_and_eager_follows(tmp_path):
    files = {
        "seeds/flour.csv": "id\n1\n",
        "models/rye.sql": "{{ config(meta={'rivers': {'automation': '*/2 * * * * *'}}) }} from {{ ref('flour') }}",
        "models/toast.sql": "{{ config(meta={'rivers': {'automation': 'eager'}}) }} from {{ ref('rye') }}",
    }
    project, storage = project_of(tmp_path, files), memory_storage()
    repo = run(project, project.model_assets(), selection=["flour"], storage=storage).repo
    daemon = rs._core.AutomationDaemon(repo=repo, storage=storage, condition_eval_interval="200ms")
    daemon.start()
    try:
        wait_until(lambda: storage.get_latest_materialization("toast"), seconds=120)
    finally:
        daemon.stop()
    with kit.locked(duckdb_files=[tmp_path / "wh.duckdb"]):  # the next tick's run may be under way
        assert query(project, "from toast") == [(1,)]
