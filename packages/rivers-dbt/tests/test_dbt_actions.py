"""What someone on call does from the UI, and what they are told."""

from datetime import datetime

import pytest
import rivers as rs
from dbt_projects import APPEND, TABLE, generic, query, step
from dbt_runs import errors, run, value
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_dbt.plan.actions import in_action
from rivers_dbt.plan.args import Args

slow = pytest.mark.slow

FILES = {
    "seeds/flour.csv": "id\n1\n",
    "models/log.sql": APPEND + "select {{ var('batch', 1) }} as id",
    "models/other.sql": APPEND + "select 1 as id",
    "models/kept.sql": "{{ config(materialized='incremental', full_refresh=false) }} select 1 as id",
    "models/report.sql": TABLE + "select id from {{ ref('log') }}",
    "models/properties.yml": {
        "groups": [{"name": "ovens", "owner": {"name": "Night shift"}}],
        "models": [
            {
                "name": "log",
                "description": "One row for each <b>batch</b>.",
                "config": {"group": "ovens"},
                "columns": [
                    {"name": "id", "data_tests": ["unique", generic("relationships", to="ref('flour')", field="id")]}
                ],
            },
            {
                "name": "other",
                "columns": [{"name": "id", "data_tests": [{"unique": {"config": {"severity": "warn"}}}]}],
            },
        ],
    },
}
each_form = pytest.mark.parametrize("shared", [True, pytest.param(False, marks=slow)], ids=["steps", "one step"])


def counts(project):
    return query(project, "select (select count(*) from log), (select count(*) from other)")[0]


def runner(project, assets):
    storage = memory_storage()
    return lambda **options: run(project, assets, storage=storage, **options)


@each_form
def test_a_full_refresh_mends_the_selected_table_and_opens_its_gate(project, shared):
    go = runner(project, project.model_assets() if shared else step(project, ["build", "--select", "fqn:*"]))
    assert go().success
    assert "log" in go(selection=["log", "other"]).failed
    before = counts(project)
    outcome = go(action="full_refresh", selection=["log"])
    assert set(outcome.materialized) == {"log"}, errors(outcome)
    assert (before, counts(project)) == ((2, 2), (1, 2))
    assert outcome.staleness["report"] == "Stale"
    assert not shared or go(selection=["report"]).success


@slow
@each_form
def test_the_action_test_builds_nothing_and_closes_and_opens_the_gate(project, shared):
    commands = (["seed"], ["run", "--full-refresh"], ["test"])
    go = runner(project, project.model_assets() if shared else step(project, *commands))
    assert go().success
    query(project, "insert into log values (7)")
    outcome = go(action="test", selection=["log"])
    assert "relationships_log_id" in outcome.failed["log"]
    assert "bad data" in go(selection=["report"]).failed["report"]
    query(project, "delete from log where id = 7; insert into flour values (2)")
    outcome = go(action="test", selection=["log"])
    assert (set(outcome.observed), outcome.materialized) == ({"log"}, {}), errors(outcome)
    assert outcome.log.count("PASS unique_log_id") == 1
    assert "unique_other_id" not in outcome.log
    assert (counts(project), query(project, "select count(*) from flour")) == ((1, 1), [(2,)])
    assert go(selection=["report"]).success


@slow
def test_a_full_refresh_that_would_append_or_lose_other_partitions_is_not_run(project):
    assert "does not apply" in errors(run(project, step(project), action="full_refresh", selection=["kept"]))
    daily = project.model_assets(select="other", partitions_def=rs.PartitionsDefinition.daily(datetime(2024, 3, 1)))
    assert "full_refresh" not in {action.name for action in daily[0].output_defs[0].actions}
    for day in ("2024-03-01", "2024-03-02"):
        assert run(project, daily, partition=day).success
    config = {"assets": {"other": {"config": {"full_refresh": True}}}}
    assert "that partition's rows alone" in errors(run(project, daily, partition="2024-03-03", config=config))
    assert query(project, "select count(*) from other") == [(2,)]


@pytest.mark.parametrize(
    ("words", "refresh", "test"),
    [
        (
            "--target run build -s a b --vars x",
            "--target run build --vars x --full-refresh",
            "--target run test --vars x",
        ),
        ("run -f --sample 3d --exclude a", "run --sample 3d --exclude a --full-refresh", "test --exclude a"),
        ("snapshot --selector all", "snapshot", "test"),
        ("run-operation grant", "run-operation grant", None),
    ],
)
def test_an_action_keeps_a_commands_settings_and_drops_its_selection(words, refresh, test):
    acting = [in_action(Args.parse(words.split(), {}), action) for action in ("full_refresh", "test")]
    assert [args and " ".join(args.words) for args in acting] == [refresh, test]


@slow
def test_the_summary_and_the_alerts_have_the_owner_and_the_tests(project):
    heard = []
    steps = project.model_assets()
    sensor, go = kit.alert_sensor(heard.append, steps), runner(project, steps)
    summary = value(go(sensors=[sensor]).materialized["log"], "table/summary")
    assert all(text in summary.replace("\\", "") for text in ("Night shift", "One row for each", "unique_log_id"))
    assert "<b>" not in summary
    outcome = go(selection=["log", "other"], sensors=[sensor])
    outcome.repo.evaluate_sensor(sensor.name)
    assert sorted((each.kind, each.subject, each.count, each.owner) for each in heard) == [
        ("test_failed", "unique_log_id", 1, "Night shift"),
        ("test_warned", "unique_other_id", 1, None),
    ]
