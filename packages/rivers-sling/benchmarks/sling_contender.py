"""One whole run of a replication: `sling_contender.py rivers|steps|dagster FILE`.

`rivers` is this plugin or the bundled integration, whichever the environment has. `steps` is this plugin's
`stream_assets()`. CONNECTIONS holds the connections as JSON.
"""

import json
import os
import sys

kind, path = sys.argv[1:]
connections = json.loads(os.environ["CONNECTIONS"])

if kind != "dagster":
    import rivers as rs
    from rivers.integrations.sling import SlingConnection, SlingReplication, SlingResource

    replication = SlingReplication(path)

    @replication.assets(name="load")
    def load(context: rs.AssetExecutionContext, sling: SlingResource):
        yield from sling.replicate(context, replication)

    resource = SlingResource(connections=[SlingConnection(**connection) for connection in connections])
    assets = replication.stream_assets() if kind == "steps" else [load]
    assert rs.CodeRepository(assets=assets, resources={"sling": resource}).materialize().success
else:
    import dagster
    from dagster_sling import SlingConnectionResource, SlingResource, sling_assets

    @sling_assets(replication_config=path)
    def load(context, sling: SlingResource):
        yield from sling.replicate(context=context)

    resource = SlingResource(connections=[SlingConnectionResource(**connection) for connection in connections])
    assert dagster.materialize([load], resources={"sling": resource}).success
