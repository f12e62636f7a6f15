"""What the first release stored still opens."""

from pathlib import Path

import dlt
from airbyte_site import described, record, state, status


def test_a_snapshot_gives_the_same_outputs_and_code_versions(server, airbyte):
    [asset] = airbyte.workspace_assets(snapshot=Path(__file__).with_name("format_1") / "workspace.json", refresh=False)
    found = [(output.name, output.code_version, output.metadata["table/schema"]) for output in asset.output_defs]
    assert found == [("in_boats", "8d02f49ab4f17e9a", "landing"), ("in_trips", "3a9135f9929d2aec", "landing")]
    assert server.exchanges == []


def test_a_connector_resumes_from_its_stored_state(site):
    message = {"type": "STREAM", "stream": {"stream_descriptor": {"name": "boats"}, "stream_state": {"id": 1}}}

    @dlt.resource
    def boats():
        dlt.current.resource_state()["airbyte"] = {"version": 1, "message": message}
        yield {"id": 1}

    site.pipeline.run(dlt.source(lambda: boats, name="port")())
    source = site.source([described("boats", default_cursor_field=["id"])])
    site.run(source, status("boats"))
    site.fails("may have been loaded by rivers-airbyte 0.1.0", source, record("boats", id=1), status("boats"))
    site.run(source, record("boats", id=2), state("boats", 2), status("boats"))
    assert site.last_call["state"] == [message]
    assert site.sql("SELECT id FROM raw.boats ORDER BY id") == [(1,), (2,)]


def test_a_state_that_remembers_records_has_version_2_and_a_later_one_is_refused(site, monkeypatch):
    crew = described("crew", source_defined_primary_key=[["id"]])
    source = site.source([described("boats", default_cursor_field=["id"]), crew])
    site.run(source, record("boats", id=2), state("boats", 2), state("crew", 1))
    stored = {name: each["airbyte"] for name, each in site.pipeline.state["sources"]["port"]["resources"].items()}
    assert (stored["boats"]["version"], stored["crew"]["version"]) == (2, 1)
    assert stored["boats"]["loaded"] == {"hashes": [[2, "jO5exzdBFV0="]], "probes": ""}
    monkeypatch.setattr("rivers_airbyte.connectors.source._STATE_VERSION", 1)
    site.fails("The state of boats was written by a newer rivers-airbyte", source)
