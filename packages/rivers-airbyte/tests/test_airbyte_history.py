"""What one run leaves for the next: data versions, and the gate."""

import json

import pytest
import rivers as rs
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_airbyte import table_assets
from rivers_integration_kit.testing import materialize


@pytest.fixture
def pipeline(airbyte):
    """The connection's step and a reader of `boats`, on one storage."""

    @rs.Asset(deps=[rs.AssetDef.dep("boats")])
    def report(context: rs.AssetExecutionContext) -> rs.Materialization:
        kit.check_gate(context)
        return rs.Materialization()

    def make(key):
        assets, storage = [table_assets(key, ["boats", "trips"]), report], memory_storage()
        return lambda *names: materialize(assets, {"airbyte": airbyte}, selection=list(names), storage=storage)

    return make


@pytest.mark.parametrize(
    ("mode", "job", "report"),
    [
        ("incremental_append", {"rows": 0}, "UpToDate"),
        ("incremental_deduped_history", {"rows": 0}, "UpToDate"),
        ("incremental_append", {"rows": 1}, "Stale"),
        ("incremental_append", {"rows": 0, "logs": [[], []], "earlier_rows": 3}, "Stale"),
        ("full_refresh_overwrite", {"rows": 0}, "Stale"),
    ],
)
def test_only_a_sync_that_changed_no_row_keeps_the_version(server, pipeline, mode, job, report):
    run = pipeline(server.add_connection(mode=mode))
    run("boats", "report")
    server.next_job = job
    assert [run("boats").staleness["report"] for _ in range(2)] == [report, report]


@pytest.mark.parametrize("between", ["a scheduled sync", "a run of another output", "no counts"])
def test_an_empty_sync_gets_a_new_version_if_rows_may_have_come_unseen(server, pipeline, between):
    run = pipeline(key := server.add_connection())
    run("boats", "report")
    if between == "a scheduled sync":
        server.add_job(key)
    elif between == "a run of another output":
        run("trips")
    else:
        server.fail("get_without_logs", 404)
    server.next_job = {"rows": 0}
    assert run("boats").staleness["report"] == "Stale"


def test_half_an_append_stops_the_readers_of_later_runs_until_a_sync_is_recorded(server, airbyte, pipeline):
    run = pipeline(key := server.add_connection(mode="full_refresh_append"))
    server.next_job = {"outcome": "failed"}
    run("boats")
    assert "may have appended rows of boats" in run("report").failed["report"]
    server.next_job = {}
    airbyte.sync(key)
    assert (run("boats").success, run("report").success) == (True, True)


@pytest.mark.parametrize("key", [[], [["id"]]])
def test_a_connector_that_sends_only_a_new_state_keeps_the_version_and_names_its_table(site, key):
    from airbyte_site import described, record, state, status

    from rivers_dlt import DltSourceAssets

    pipeline, storage = site.pipeline, memory_storage()
    port = DltSourceAssets(site.source([described("boats", source_defined_primary_key=key)]), pipeline=pipeline)
    report = rs.Asset(name="report", deps=[rs.AssetDef.dep("port_boats")])(lambda: rs.Materialization())

    @port.assets()
    def load(context):
        yield from port.load(context, pipeline)

    def run(selection, at, *records):
        (site.folder / "script").write_text(json.dumps([*records, state("boats", at), status("boats")]))
        return materialize([load, report], selection=selection, storage=storage).staleness["report"]

    assert run(None, 1, record("boats", id=1)) == run(["port_boats"], 2) == "UpToDate"
    assert run(["port_boats"], 3, record("boats", id=2)) == "Stale"
    assert site.last_call["state"] == [state("boats", 2)["state"]]
    said = load.output_defs[0].metadata
    assert (said["table/schema"], said["table/name"], "table/unknown" in said) == ("raw", "boats", False)
