"""One run of a replication and the dbt project on it: `reuse_contender.py reuse|ours|bundled|dagster FOLDER`.

Ours keep rivers' storage in the folder, and print how long the run itself took, and the deciding in it.
"""

import json
import sys
import time
from pathlib import Path

kind, folder = sys.argv[1], Path(sys.argv[2])
streams = folder / "replication.yaml"
connections = json.loads((folder / "connections.json").read_text()) if streams.exists() else []

if kind in ("reuse", "ours"):
    import rivers as rs

    from rivers_dbt import DbtProject, DbtResource, sources_from
    from rivers_dbt.run.reuse import Reuse

    loaders, resources = [], {}
    if connections:
        from rivers_sling import SlingConnection, SlingReplication, SlingResource

        loaders = SlingReplication(streams).stream_assets()
        resources["sling"] = SlingResource(connections=[SlingConnection(**each) for each in connections])
    project = DbtProject(folder, source_asset_fn=sources_from(loaders))
    resources["dbt"] = DbtResource(project, reuse=kind == "reuse")
    repo = rs.CodeRepository(assets=[*loaders, *project.model_assets()], resources=resources)
    repo.resolve(rs.Storage.embedded(str(folder / "storage")))
    deciding, begin = [], Reuse.begin

    def timed(reuse):
        started = time.perf_counter()
        yield from begin(reuse)
        deciding.append(time.perf_counter() - started)

    Reuse.begin = timed
    started = time.perf_counter()
    result = repo.materialize()
    print(f"\nran for {time.perf_counter() - started} decided in {sum(deciding)}")
    assert result.success
    repo._release_storage()  # as rivers' CLI does: RocksDB can abort a process that exits with it open
elif kind == "bundled":
    import rivers as rs
    from rivers.integrations.dbt import DbtProject, DbtResource
    from rivers.integrations.sling import SlingConnection, SlingReplication, SlingResource

    replication, project = SlingReplication(streams), DbtProject(project_dir=folder, profiles_dir=folder)

    @replication.assets(name="load")
    def load(context: rs.AssetExecutionContext, sling: SlingResource):
        yield from sling.replicate(context, replication)

    @project.assets(name="models")
    def models(context, dbt: DbtResource):
        yield from dbt.cli(["build"], context)

    sling = SlingResource(connections=[SlingConnection(**each) for each in connections])
    for step in (load, models):
        resources = {"sling": sling, "dbt": DbtResource(project_dir=project)}
        assert rs.CodeRepository(assets=[step], resources=resources).materialize().success
else:
    import dagster
    from dagster_dbt import DbtCliResource, DbtProject, dbt_assets
    from dagster_sling import SlingConnectionResource, SlingResource, sling_assets

    project = DbtProject(project_dir=folder, profiles_dir=folder)

    @sling_assets(replication_config=streams)
    def load(context, sling: SlingResource):
        yield from sling.replicate(context=context)

    @dbt_assets(manifest=project.manifest_path)
    def models(context: dagster.AssetExecutionContext, dbt: DbtCliResource):
        yield from dbt.cli(["build"], context=context).stream()

    sling = SlingResource(connections=[SlingConnectionResource(**each) for each in connections])
    for step in (load, models):
        resources = {"sling": sling, "dbt": DbtCliResource(project_dir=project)}
        assert dagster.materialize([step], resources=resources).success
