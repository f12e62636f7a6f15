import rivers as rs

from rivers_airbyte import AirbyteResource

airbyte = AirbyteResource()  # the variables name a stand-in on the loopback
repo = rs.CodeRepository(
    airbyte.workspace_assets(snapshot="workspace.json", refresh=False),
    resources={"airbyte": airbyte},
    default_executor=rs.Executor.kubernetes(),
)
