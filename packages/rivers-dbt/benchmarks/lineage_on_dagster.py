"""Runs a project's models with dagster-dbt. Given a file, it asks for column lineage and writes that there."""

import json
import sys
from pathlib import Path

import dagster as dg
from dagster_dbt import DagsterDbtTranslator, DbtCliResource, DbtProject, dbt_assets

folder, *file = sys.argv[1:]
project = DbtProject(project_dir=folder, profiles_dir=folder)


class ByLineageName(DagsterDbtTranslator):
    def get_asset_key(self, props):
        name = props["name"] if props.get("version") is None else f"{props['name']}_v{props['version']}"
        return dg.AssetKey([props["source_name"], name] if props["resource_type"] == "source" else [name])


@dbt_assets(manifest=project.manifest_path, select="resource_type:model", dagster_dbt_translator=ByLineageName())
def models(context: dg.AssetExecutionContext, dbt: DbtCliResource):
    events = dbt.cli(["run"], context=context).stream()
    yield from events.fetch_column_metadata() if file else events


result = dg.materialize([models], resources={"dbt": DbtCliResource(project_dir=project)})
found = {}
for event in result.get_asset_materialization_events():
    if lineage := event.materialization.metadata.get("dagster/column_lineage"):
        for column, deps in lineage.value.deps_by_column.items():
            parents = [".".join([*dep.asset_key.path, dep.column_name]) for dep in deps]
            found[".".join([*event.asset_key.path, column])] = parents
if file:
    Path(file[0]).write_text(json.dumps(found))
