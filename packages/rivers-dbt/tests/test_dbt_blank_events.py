"""dbt builds a node whose `meta` it cannot put in an event, but then reports little or nothing of it until the end."""

import re

import pytest
import rivers as rs
from dbt_projects import APPEND, BROKEN, DBT, SLOW, TABLE, project_of, query, settings, step, with_tests
from dbt_runs import errors, publisher, run, value

from rivers_dbt import DbtResource

pytestmark = [pytest.mark.slow, pytest.mark.v1]

NUMBER_AS_KEY, INFINITE = {"sizes": {1: "small"}}, {"shelf_life": float("inf")}
RETRY = rs.RetryPolicy(max_retries=1)

each_way = pytest.mark.parametrize(
    ("meta", "executable"),
    [
        (NUMBER_AS_KEY, None),
        pytest.param(NUMBER_AS_KEY, DBT, marks=pytest.mark.slow),
        (INFINITE, None),
        pytest.param(INFINITE, DBT, marks=pytest.mark.slow),
    ],
    ids=["key-worker", "key-executable", "infinite-worker", "infinite-executable"],
)


@pytest.fixture
def project_with(tmp_path, monkeypatch):
    def make(meta, files):
        monkeypatch.delenv("PYTEST_CURRENT_TEST")  # with it, dbt raises where it would warn
        everywhere = settings(models={"+meta": meta}, data_tests={"+meta": meta})
        return project_of(tmp_path, {"dbt_project.yml": everywhere, **files})

    return make


@each_way
def test_each_output_gets_its_own_verdict_and_a_failed_test_closes_the_gate(project_with, meta, executable):
    files = {
        "models/a_lead.sql": APPEND + "select 1 as id",
        "models/rye.sql": APPEND + "select 1 as id",
        "models/spelt.sql": APPEND + "select null::int as id",
        "models/toast.sql": APPEND + "from {{ ref('spelt') }}",
        "models/burnt.sql": APPEND + BROKEN,
        "models/properties.yml": with_tests(rye=["not_null"], spelt=["not_null"]),
    }
    project = project_with(meta, files)
    outcome = run(project, [step(project), publisher("report", "spelt")], DbtResource(project, executable=executable))
    assert set(outcome.materialized) == {"rye"}
    assert value(outcome.materialized["rye"], "dbt/tests") == {"not_null_rye_id": "pass"}
    assert executable or list(value(outcome.materialized["rye"], "rivers/schema")) == ["id"]
    assert "the test not_null_spelt_id on spelt failed" in outcome.failed["spelt"]
    assert "no_such_table" in outcome.failed["burnt"]
    assert "dbt stopped" not in errors(outcome)


@each_way
def test_a_model_that_was_appending_when_dbt_died_is_not_retried(project_with, meta, executable):
    dies = """
def model(dbt, session):
    import os
    dbt.config(materialized='incremental')
    os.kill(os.getpid(), 9)
    return session.sql('select 1')
"""
    project = project_with(meta, {"models/rye.py": dies})
    outcome = run(project, step(project, retry=RETRY), DbtResource(project, executable=executable))
    assert "Not retrying: another attempt could write the rows of rye twice." in outcome.log


def test_a_microbatch_model_that_is_stopped_half_way_closes_the_gate(project_with):
    batches = """
        {{ config(materialized='incremental', incremental_strategy='microbatch', concurrent_batches=false) }}
        {{ config(event_time='day', batch_size='day', begin='2024-03-01') }}
        {% set rows = 1000000000000 if model.batch and model.batch.id == '20240302' else 1 %}
        select day, (select max(hash(range)) from range({{ rows }})) as n from {{ ref('sales') }}
    """
    sales = TABLE + "{{ config(event_time='day') }} select timestamp '2024-03-01' + to_days(range) as day from range(2)"
    files = {"seeds/a_lead.csv": "id\n1\n", "models/daily.sql": batches, "models/sales.sql": sales}
    project = project_with(NUMBER_AS_KEY, files)
    DbtResource(project).cli(["run", "--select", "sales"]).wait()  # a cold start is silent too
    window = ["--event-time-start", "2024-03-01", "--event-time-end", "2024-03-03"]
    assets = [step(project, ["build", *window]), publisher("report", "daily")]
    outcome = run(project, assets, DbtResource(project, idle_timeout=6))
    assert query(project, "select count(*) from daily") == [(1,)]
    assert "there is bad data in daily" in outcome.failed["a_lead"]
    assert "Skipped" in outcome.failed["report"]


def test_the_warning_about_an_event_holds_no_fragment_of_a_secret(project_with, monkeypatch):
    monkeypatch.setenv("OVEN_TOKEN", "s3cr" * 60)
    project = project_with(NUMBER_AS_KEY, {"models/rye.sql": "select no_such_column, '{{ env_var('OVEN_TOKEN') }}'"})
    outcome = run(project, step(project))
    assert "Unable to parse logging event" in outcome.log
    assert "s3cr" not in outcome.everything


@pytest.mark.parametrize(("end", "executable"), [("crash", None), ("crash", DBT), ("timeout", None)])
def test_a_test_whose_failure_dbt_could_not_report_before_its_end_closes_the_gate(project_with, executable, end):
    dies = "import os\ndef model(dbt, session):\n dbt.ref('first')\n os._exit(9)\n return session"
    files = {
        "seeds/a_lead.csv": "id\n1\n",
        "models/spelt.sql": TABLE + "select null::int as id",
        "models/first.sql": "from {{ ref('a_lead') }}",
        **({"models/dies.py": dies} if end == "crash" else {"models/slow.sql": SLOW + " -- {{ ref('first') }}"}),
        "models/properties.yml": with_tests(spelt=["not_null"]),
    }
    project = project_with(NUMBER_AS_KEY, files)
    assets = [step(project, ["build", "--threads", "1"]), publisher("report", "spelt")]
    DbtResource(project).cli(["ls"]).wait()  # a cold start is silent too
    limit = 6 if end == "timeout" else None
    outcome = run(project, assets, DbtResource(project, executable=executable, idle_timeout=limit))
    assert re.search("a test of it may have failed|not_null_spelt_id on spelt failed", outcome.failed["spelt"])
    assert "Skipped" in outcome.failed["report"]
