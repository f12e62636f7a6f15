"""`clear`, and the columns that the kit compares."""

import json

import pytest
import rivers as rs
from airbyte_stand_in import COLUMNS

from rivers_integration_kit import multi_asset
from rivers_integration_kit.testing import materialize


@pytest.fixture
def ferries(server, airbyte):
    class Ferries:
        def __init__(self, mode="incremental_append", **options):
            self.id, self.storage = (
                server.add_connection(streams=("north.boats", "trips"), mode=mode),
                rs.Storage.memory(),
            )
            self.step = airbyte.connection_asset(airbyte.get_connection(self.id), **options)

        def run(self, *selection, **options):
            def body(context):
                yield rs.Materialization(output_name="report")

            report = multi_asset(body, [rs.AssetDef("report", deps=[rs.AssetDef.dep("boats")])])
            options |= {"selection": list(selection or ("boats", "trips")), "storage": self.storage}
            return materialize([self.step, report], {"airbyte": airbyte}, **options)

    return Ferries


def test_a_clear_waits_for_a_running_sync_empties_one_stream_and_stops_its_readers_until_the_next(server, ferries):
    ferries = ferries()
    assert ferries.run().success
    running = server.add_job(ferries.id, seconds=600)
    server.after(rf"GET .*jobs/{running.id}", running.end)
    outcome = ferries.run("boats", action="clear")
    assert (outcome.failed, running.status) == ({}, "succeeded")
    assert [job.cleared for job in server.jobs[2:]] == [[{"name": "boats", "namespace": "north"}]]
    assert (outcome.staleness["boats"], outcome.staleness["trips"]) == ("Missing", "UpToDate")
    assert "it was cleared" in ferries.run("report").failed["report"]
    assert ferries.run("boats", "report").success


@pytest.mark.parametrize("is_begun", [False, True])
def test_a_clear_that_fails_closes_the_gate_only_if_it_may_have_begun(server, ferries, is_begun):
    ferries = ferries()
    assert ferries.run().success
    server.next_job = {"outcome": "failed"}
    if not is_begun:
        server.fail("clear/stream", 403)
    assert "it was not cleared" in ferries.run("boats", action="clear").failed["boats"]
    assert ferries.run("report").success is not is_begun


def test_half_an_append_holds_syncs_back_until_each_of_its_streams_is_cleared(server, ferries):
    ferries = ferries("full_refresh_append")
    server.add_job(ferries.id, outcome="failed")
    assert ferries.run("boats", action="clear").success
    assert "appended rows of trips," in ferries.run().failed["trips"]
    assert ferries.run("boats", "trips", action="clear").success
    assert [job.status for job in server.jobs[1:]] == ["succeeded"] * 3
    assert ferries.run().success


def test_a_stream_with_derived_tables_cannot_be_cleared(server, ferries):
    ferries = ferries(normalization_tables={"trips": ["trips_stops"]})
    assert "does not apply" in ferries.run("trips", action="clear").failed["trips"]
    assert server.jobs == []


def test_a_field_that_the_stream_no_longer_has_is_a_change_whatever_columns_are_declared(ferries, monkeypatch):
    ferries = ferries(columns={"trips": {"id": "bigint"}})
    assert ferries.run().success
    monkeypatch.delitem(COLUMNS, "seen")
    change = json.loads(ferries.run().materialized["trips"]["table/schema_change"])["Json"]["value"]
    assert json.loads(change) == {"removed": {"seen": "timestamptz"}}
