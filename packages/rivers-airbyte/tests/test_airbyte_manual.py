from pathlib import Path

import duckdb
import pytest
from airbyte_connector_installs import installed

from rivers_airbyte import AirbyteResource
from rivers_integration_kit.testing import materialize


@pytest.fixture
def environment(server, monkeypatch):
    for name, value in server.settings(poll_interval=0.02).items():
        monkeypatch.setenv(f"AIRBYTE_{name.upper()}", str(value))


@pytest.mark.snippets("packages/rivers-airbyte/README.md")
def test_the_code_in_the_readme_runs(server, environment, snippets):
    server.add_connection()
    assert snippets("python")[0].execute({"__name__": __name__})["repo"].materialize().success
    assert len(server.jobs) == 1


@pytest.mark.snippets("docs/airbyte.md")
def test_the_code_in_the_manual_runs(server, environment, monkeypatch, tmp_path, snippets):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DLT_LOCAL_DIR", str(tmp_path))  # dlt keeps the folder that it was imported in
    Path("faker").symlink_to(installed("faker").parents[1])
    monkeypatch.setenv("FERRIES_CONNECTION_ID", server.add_connection(prefix="in_"))
    page = {"__name__": __name__}
    for block in snippets("python"):
        block.execute(page)

    with duckdb.connect("people.duckdb") as database:
        assert database.execute("SELECT count(*) FROM landing.users").fetchall() == [(20,)]
    assert page["repo"].materialize().success
    assert page["nightly"].get_job("nightly").execute().success
    for assets, outputs in (
        (page["assets"], {"raw_in_boats", "raw_in_trips"}),
        ([page["ferries"]], {"in_boats", "in_trips"}),
        ([page["checked"]], {"checked_in_boats", "checked_in_trips"}),
        ([page["declared"]], {"in_boats", "in_trips", "in_trips_stops"}),
    ):
        assert set(materialize(assets, {"airbyte": page["airbyte"]}).materialized) == outputs
    assert len(server.jobs) == 6
    dispositions = {name: resource.write_disposition for name, resource in page["shop"].selected_resources.items()}
    assert dispositions == {"users": "merge", "products": "replace"}


def test_the_reference_names_every_field_of_the_resource():
    assert [name for name in AirbyteResource.model_fields if f" {name}: " not in AirbyteResource.__doc__] == []
