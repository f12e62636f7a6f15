import json
import os
import subprocess
import sys

import pytest
import rivers as rs
from airbyte_stand_in import WORKSPACE

from rivers_airbyte import AirbyteError
from rivers_integration_kit.testing import materialize

OTHER_WORKSPACE = "22222222-2222-4222-8222-222222222222"


def names(assets):
    return {asset.name: [output.name for output in asset.output_defs] for asset in assets}


@pytest.mark.parametrize(("count", "requests"), [(230, 5), (300, 6)])
def test_hundreds_of_connections_load_in_a_few_requests(server, airbyte, count, requests):
    for number in range(count):
        server.add_connection(f"Line {number}", prefix=f"l{number}_")
    assets = airbyte.workspace_assets()
    assert len(names(assets)) == count
    assert len(server.exchanges) == requests
    assert assets[0].output_defs[0].metadata["table/schema"] == "landing"


@pytest.mark.parametrize("change", ["add", "delete"])
def test_a_listing_that_shifts_between_pages_gives_each_connection_once(server, airbyte, change):
    keys = [server.add_connection(f"Line {number}", prefix=f"l{number}_") for number in range(150)]

    def add_at_the_front():
        new = server.add_connection("New")
        server.connections = {new: server.connections.pop(new), **server.connections}

    server.after(
        "GET .*/connections$", add_at_the_front if change == "add" else lambda: server.connections.pop(keys[0])
    )
    steps = [asset.name for asset in airbyte.workspace_assets()]
    assert sorted(steps) == sorted(f"airbyte_line_{number}" for number in range(len(keys)))


def test_shared_names_are_told_apart_whatever_the_order(server, airbyte):
    one, two = server.add_connection("Twin", ["boats", "nets"]), server.add_connection("twin", ["boats"])
    server.add_connection("Crews", ["north.crew", "south.crew", "nets"])
    server.add_connection("Empty", [])
    expected = {
        "airbyte_crews": ["crews_nets", "north_crew", "south_crew"],
        f"airbyte_twin_{one[:8]}": [f"twin_{one[:8]}_boats", f"twin_{one[:8]}_nets"],
        f"airbyte_twin_{two[:8]}": [f"twin_{two[:8]}_boats"],
    }
    assert names(airbyte.workspace_assets()) == expected
    server.connections = dict(reversed(server.connections.items()))
    for connection in server.connections.values():
        connection["configurations"]["streams"].reverse()
    assets = airbyte.workspace_assets()
    assert names(assets) == expected
    assert len(materialize(assets, {"airbyte": airbyte}).materialized) == 6
    assert len(server.jobs) == 3
    with pytest.raises(ValueError, match="both get the output name"):
        airbyte.workspace_assets(name_fn=lambda connection, stream: stream.label)


def test_the_filter_the_prefix_and_the_callbacks_hold(server, airbyte):
    class Tables(rs.BaseIOHandler):
        def handle_output(self, context, obj):
            raise AssertionError("Airbyte has written the table")

        def load_input(self, context):
            return f"rows of {context.asset_metadata['table/name']}"

    @rs.Asset
    def reader(ab_BOATS):
        return rs.Materialization(metadata={"got": ab_BOATS})

    tag = {"tagId": WORKSPACE, "workspaceId": WORKSPACE, "name": "nightly", "color": "000000"}
    server.add_connection("Night Ferries!", ["boats"], tags=[tag])
    server.add_connection("Dag på Ö", ["boats"])
    assert [asset.output_defs[0].group for asset in airbyte.workspace_assets()] == ["dag_på_ö", "night_ferries"]
    assert [asset.output_defs[0].group for asset in airbyte.workspace_assets(group="all")] == ["all", "all"]
    assets = airbyte.workspace_assets(
        connection_filter=lambda connection: "nightly" in [tag.name for tag in connection.tags],
        name_prefix="ab_",
        name_fn=lambda connection, stream: stream.name.upper(),
        group_fn=lambda connection: connection.destination.destination_type,
        io_handler_fn=lambda connection: Tables(),
        automation_condition_fn=lambda connection: rs.AutomationCondition.on_cron("0 2 * * *"),
        normalization_tables_fn=lambda connection: {"boats": ["boats_engines"]},
    )
    assert names(assets) == {"ab_airbyte_night_ferries_": ["ab_BOATS", "ab_boats_engines"]}
    assert assets[0].output_defs[0].group == "postgres"
    assert assets[0].automation_condition is not None
    assert "rows of boats" in materialize([*assets, reader], {"airbyte": airbyte}).materialized["reader"]["got"]


def test_several_workspaces_need_an_id(server, airbyte):
    server.add_connection("Here")
    server.add_connection("There", workspaceId=OTHER_WORKSPACE)
    with pytest.raises(AirbyteError, match=f"workspace_id: {WORKSPACE}, {OTHER_WORKSPACE}"):
        airbyte.workspace_assets()
    assert list(names(airbyte.workspace_assets(OTHER_WORKSPACE))) == ["airbyte_there"]


def test_a_snapshot_serves_when_airbyte_is_down_and_only_then(server, airbyte, tmp_path, caplog):
    snapshot = tmp_path / "saved" / "workspace.json"
    server.add_connection("Färjor", ["port.båtar"], prefix="in_", namespaceDefinition="source")
    down = server.fail("", None, times=100)
    for options, advice in (({}, "With snapshot="), ({"snapshot": snapshot}, "no snapshot at")):
        with pytest.raises(AirbyteError, match=f"(?s)Cannot load the Airbyte workspace.*{server.url}.*{advice}"):
            airbyte.workspace_assets(**options)

    def load(*workspace, **options):
        [asset] = airbyte.workspace_assets(*workspace, snapshot=snapshot, **options)
        return [(each.name, each.metadata, each.code_version) for each in asset.output_defs]

    down.times = 0
    live = load()
    assert "password" not in snapshot.read_text("utf-8")
    down.times = 100
    assert load() == live
    assert "Using the snapshot" in caplog.text

    requests = len(server.exchanges)
    snapshot.write_text(snapshot.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert load(WORKSPACE, refresh=False) == live
    assert len(server.exchanges) == requests
    with pytest.raises(AirbyteError, match="not of"):
        load(OTHER_WORKSPACE, refresh=False)

    down.status = 403
    with pytest.raises(AirbyteError, match="HTTP 403"):
        load()
    for text in ("{", json.dumps({"version": 2, "workspace_id": None, "connections": []})):
        snapshot.write_text(text)
        with pytest.raises(AirbyteError, match="is not a workspace snapshot"):
            load(refresh=False)


def test_a_login_that_may_not_read_destinations_still_loads(server, airbyte, caplog):
    key = server.add_connection()
    server.fail("destinations", 403, times=2)
    metadata = airbyte.workspace_assets()[0].output_defs[0].metadata
    assert (metadata["table/name"], metadata.get("table/schema"), metadata["table/pattern"]) == (
        "boats",
        None,
        "*.boats",
    )
    assert airbyte.get_connection(key).destination is None
    assert "may lack table/schema" in caplog.text


LOCATION = """
import os, rivers as rs
from rivers.integrations.airbyte import AirbyteResource

airbyte = AirbyteResource()
synced = airbyte.workspace_assets()
with open("imports", "a") as imports:
    print(os.getpid(), len(synced), file=imports)

@rs.Asset
def left():
    return rs.Materialization()

@rs.Asset
def right():
    return rs.Materialization()

repo = rs.CodeRepository(assets=[*synced, left, right], resources={"airbyte": airbyte})
"""


def test_workers_do_not_fetch_the_workspace_again(server, tmp_path):
    server.add_connection()
    (tmp_path / "location.py").write_text(LOCATION)
    env = os.environ | {f"AIRBYTE_{name.upper()}": value for name, value in server.settings().items()}
    (temporary := tmp_path / "tmp").mkdir()
    program = "import location; assert location.repo.materialize().success"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env | {"TMPDIR": str(temporary)}, check=True)
    imports = dict(line.split() for line in (tmp_path / "imports").read_text().splitlines())
    assert len(imports) > 1
    assert set(imports.values()) == {"1"}
    assert len(server.seen("GET .*/connections$")) == 1
    assert not list(temporary.glob("rivers-*/*"))
