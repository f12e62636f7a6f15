"""Each thing that we take from dbt's insides is taken away, and no promise lapses silently."""

import pytest
import rivers as rs
from dbt_projects import APPEND, DBT, TABLE, VERSION, query, step, with_tests, write
from dbt_runs import errors, publisher, run

import rivers_dbt
from rivers_dbt import DbtResource

pytestmark = pytest.mark.v1

FILES = {
    "models/a_lead.sql": APPEND + "select 1 as id",
    "models/burnt.sql": TABLE + "select null::int as id",
    "models/properties.yml": with_tests(burnt=["not_null"]),
}
WITHOUT_EVENT = """
from dbt_common.events.event_manager_client import get_event_manager
callbacks = get_event_manager().callbacks
callbacks[:] = [lambda event, each=each: event.info.name == "%s" or each(event) for each in callbacks]
"""


@pytest.fixture
def changed_dbt(project, tmp_path, monkeypatch):
    """Builds the project with a dbt that some code has changed. dbt imports any module named `dbt_*` as a plugin."""

    def build(code, **fields):
        write(tmp_path, {"libraries/dbt_changed.py": code})
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "libraries"))
        assets = [step(project, retry=rs.RetryPolicy(max_retries=1)), publisher("report", "burnt")]
        outcome = run(project, assets, DbtResource(project, **fields))
        assert not {"burnt", "report"} & set(outcome.materialized)
        return outcome

    return build


def test_without_the_event_that_gives_the_plan_nothing_is_recorded(project, changed_dbt):
    outcome = changed_dbt(WITHOUT_EVENT % "ConcurrencyLine")
    assert f"Cannot tell whether this has passed its tests with dbt-core {VERSION}" in outcome.failed["burnt"]
    assert (outcome.materialized, query(project, "from a_lead")) == ({}, [(1,)])


def test_without_the_manifest_of_another_executable_nothing_is_recorded(changed_dbt):
    code = "from dbt.contracts.graph.manifest import Manifest\nManifest.write = lambda *_: None"
    assert f"passed its tests with dbt-core {VERSION}" in changed_dbt(code, executable=DBT).failed["burnt"]


def test_a_plan_that_cannot_be_read_stops_dbt_before_it_builds(project, changed_dbt):
    code = "import dbt.selected_resources as s\ndel s.SELECTED_RESOURCES\ns.set_selected_resources = len"
    assert f"cannot read the plan of dbt {VERSION}" in errors(changed_dbt(code))
    assert query(project, "show tables") == []


def test_without_the_event_of_a_start_a_model_that_appends_fails(project, changed_dbt):
    outcome = changed_dbt(WITHOUT_EVENT % "LogStartLine")
    assert f"which a safe retry needs with dbt-core {VERSION}" in outcome.failed["a_lead"]
    assert query(project, "from a_lead") == [(1,)]


@pytest.mark.parametrize("event", ["NodeFinished", "EndRunResult"])
def test_without_one_report_of_the_results_the_other_serves(changed_dbt, event):
    assert "the test not_null_burnt_id on burnt failed" in changed_dbt(WITHOUT_EVENT % event).failed["burnt"]


def test_doctor_says_when_a_version_is_untested(monkeypatch):
    def finding():
        return next(each for each in rivers_dbt.doctor() if each.subject == "dbt-core version")

    assert finding().ok, "add this release to compat/versions.py once the tests pass on it"
    monkeypatch.setitem(rivers_dbt.doctor.__globals__, "RELEASES", ("1.8",))
    assert (finding().ok, finding().detail) == (False, f"{VERSION} is untested")
