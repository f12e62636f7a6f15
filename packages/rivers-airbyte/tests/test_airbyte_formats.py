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
    message = {"type": "STREAM", "stream": {"stream_descriptor": {"name": "boats"}, "stream_state": {"at": 1}}}

    @dlt.resource
    def boats():
        dlt.current.resource_state()["airbyte"] = {"version": 1, "message": message}
        yield {"id": 1}

    site.pipeline.run(dlt.source(lambda: boats, name="port")())
    site.run(site.source([described("boats")]), record("boats", id=2), state("boats", 2), status("boats"))
    assert site.last_call["state"] == [message]
    assert site.sql("SELECT id FROM raw.boats ORDER BY id") == [(1,), (2,)]
