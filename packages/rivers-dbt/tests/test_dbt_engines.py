"""Which engine a program is, and the events of v2 that no warehouse here gives. These need no dbt."""

import json
import os

import pytest
from dbt_projects import write

from rivers_dbt.results.events import DbtResult, Log, Planned, Started, final_results
from rivers_dbt.results.otel import OtelDecoder
from rivers_dbt.run.engines import engine_of, installed_v2

MODEL, TEST = "model.bakery.rye", "test.bakery.unique_rye_id.1"
PACKAGES = "lib/python3.11/site-packages"


def environment(folder, name, version, says=""):
    about = f"{PACKAGES}/{name.replace('-', '_')}-{version}.dist-info"
    files = {f"{about}/METADATA": f"Name: {name}\nVersion: {version}\n", f"{about}/RECORD": "../../../bin/dbt,,\n"}
    write(folder, {**files, "bin/dbt": f"#!/bin/sh\necho '{says}'\n"})
    (folder / "bin/dbt").chmod(0o755)
    return str(folder / "bin/dbt")


@pytest.mark.parametrize(
    ("name", "version", "is_v2"), [("dbt-core", "1.11.3", False), ("dbt-core", "2.0.0b2", True), ("dbt", "2.0.0", True)]
)
def test_an_environments_metadata_tells_its_engine(tmp_path, monkeypatch, name, version, is_v2):
    program = environment(tmp_path, name, version)
    assert engine_of(program, os.environ).is_v2 is is_v2
    monkeypatch.setattr("sys.path", [str(tmp_path / PACKAGES)])
    assert installed_v2.__wrapped__() == (program if is_v2 else None)


@pytest.mark.parametrize(("says", "is_v2"), [("dbt-fusion 2.0.0-preview.9: With dbt", True), ("Usage: dbt", False)])
def test_with_both_in_one_environment_the_program_is_asked(tmp_path, says, is_v2):
    environment(tmp_path, "dbt-core", "1.11.3")
    assert engine_of(environment(tmp_path, "dbt", "2.0.0", says), os.environ).is_v2 is is_v2


def events(*records, record_type="SpanEnd", is_debug=False):
    decoder = OtelDecoder(dict, is_debug=is_debug)
    lines = (
        json.dumps({"record_type": record_type, "event_type": f"v1.public.events.fusion.{kind}", "attributes": about})
        for kind, about in records
    )
    return [event for line in lines for event in decoder.decode(line) if not isinstance(event, Log)]


def processed(key, outcome, **more):
    return "NodeProcessed", {"unique_id": key, "in_selection": True, "node_outcome": f"NODE_OUTCOME_{outcome}", **more}


@pytest.mark.parametrize(
    ("record", "statuses"),
    [
        (processed(MODEL, "SKIPPED", node_skip_reason="NODE_SKIP_REASON_CACHED"), ["reused"]),
        (processed(MODEL, "CANCELED"), []),
        (processed(MODEL, "SUCCESS", last_phase="EXECUTION_PHASE_RENDER"), []),
        (processed(MODEL, "SUCCESS", last_phase="EXECUTION_PHASE_RUN", in_selection=False), []),
        (processed(TEST, "SUCCESS"), []),
        (processed(TEST, "SUCCESS", node_test_detail={"test_outcome": "TEST_OUTCOME_NEW"}), ["fail"]),
        (processed(TEST, "SKIPPED", node_skip_reason="NODE_SKIP_REASON_PHASE_DISABLED"), []),
    ],
)
def test_only_what_v2_says_in_so_many_words_is_a_success(record, statuses):
    assert [event.status for event in events(record) if isinstance(event, DbtResult)] == statuses


@pytest.mark.parametrize("row", [f"{TEST} | {MODEL}", f"{TEST} |          | {MODEL}", ""])
def test_there_is_no_plan_unless_the_schedule_has_each_selected_test(row):
    schedule = {"result_type": "schedule", "content": f"Unique Id | Depends-on\n---\n{MODEL} | \n{row}"}
    listed = [("ListItemOutput", {"unique_id": key, "content": "bakery.name"}) for key in (MODEL, TEST)]
    found = events(("ShowResult", schedule), *listed, ("PhaseExecuted", {}))
    assert [plan.tests[TEST].parents for plan in found if isinstance(plan, Planned)] == ([[MODEL]] if row else [])


def test_only_debug_events_tell_a_model_that_runs_from_one_that_waits_for_a_connection():
    ready = [("NodeEvaluated", {"unique_id": key, "phase": "EXECUTION_PHASE_RUN"}) for key in ("model.p.a", MODEL)]
    records = [*ready, ("QueryExecuted", {"unique_id": MODEL, "sql": "select 1"})]
    assert events(*records, record_type="SpanStart") == [Started("model.p.a"), Started(MODEL)]
    assert events(*records, record_type="SpanStart", is_debug=True) == [Started(MODEL)]


def test_v2s_final_results_mean_what_v1s_do():
    listed = [("a", "warn", "Warn"), ("b", "skipped", "Skipped"), ("c", "error", "Compilation Error")]
    results = [{"unique_id": f"model.p.{name}", "status": status, "message": text} for name, status, text in listed]
    assert [(each.name, each.status) for each in final_results({"results": results}, ())] == [("a", "success")]
