"""A run builds its partition, and only that."""

from datetime import date, datetime

import rivers as rs
from dbt_projects import TABLE, V2, query, step, write
from dbt_runs import each_dbt, errors, publisher, run

from rivers_dbt import DbtResource

DAILY = rs.PartitionsDefinition.daily(start=datetime(2024, 3, 1))
MICROBATCH = """{{ config(materialized='incremental', incremental_strategy='microbatch', event_time='day',
    batch_size='day', begin='2024-03-01') }} """
WINDOW = """select '{{ env_var("RIVERS_PARTITION_KEY") }}' as key,
    '{{ env_var("RIVERS_PARTITION_START", "none") }}' as first,
    '{{ env_var("RIVERS_PARTITION_END", "none") }}' as after"""


FILES = {
    "models/sales.sql": "{{ config(materialized='table', event_time='day') }} "
    "select range as day from range(timestamp '2024-03-01', timestamp '2024-03-09', interval 1 day)",
    "models/daily.sql": MICROBATCH + "select day from {{ ref('sales') }}",
    "models/seen.sql": TABLE + WINDOW,
}


def days(project):
    return [day for (day,) in query(project, "select day::date from daily order by 1")]


def test_each_day_reaches_the_environment_and_microbatch_models_without_a_full_parse(project, executor):
    asset = step(project, partitions_def=DAILY)
    for key, after in (("2024-03-02", "2024-03-03"), ("2024-03-05", "2024-03-06")):
        outcome = run(project, asset, partition=key, executor=executor)
        assert set(outcome.materialized) == {"sales", "daily", "seen"}, errors(outcome)
        assert query(project, "from seen") == [(key, f"{key} 00:00:00", f"{after} 00:00:00")]
        assert "rivers/schema" in outcome.materialized["daily"]
        assert "Unable to do partial parsing" not in outcome.log
    assert days(project) == [date(2024, 3, 2), date(2024, 3, 5)]


def test_a_static_partition_has_a_key_but_no_window(project):
    asset = step(project, select="seen", partitions_def=rs.PartitionsDefinition.static_(["north $HOME", "south"]))
    assert run(project, asset, partition="north $HOME").success
    assert query(project, "from seen") == [("north $HOME", "none", "none")]


@each_dbt
def test_a_failed_batch_is_named_and_closes_the_gate(project, executable):
    fails = "select day, if(day = '2024-03-02', error('burnt'), 1) as ok from {{ ref('sales') }}"
    write(project.project_dir, {"models/daily.sql": MICROBATCH + fails, "models/seen.sql": "select 1 as id"})
    asset = step(project, ["build", "--event-time-start", "2024-03-01", "--event-time-end", "2024-03-04"])
    outcome = run(project, [asset, publisher("report", "daily")], DbtResource(project, executable=executable))
    assert days(project) == [date(2024, 3, 1), date(2024, 3, 3)][: 1 if V2 else 2]  # v2 stops at a failed batch
    assert not {"daily", "report"} & set(outcome.materialized)
    assert V2 or "- daily: partial success, these batches are not built: 2024-03-02: " in outcome.failed["daily"]
    assert "burnt" in outcome.failed["daily"]
