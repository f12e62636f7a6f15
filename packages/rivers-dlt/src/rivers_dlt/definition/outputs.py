"""A source's resources as outputs: names, lineage, and where each table is."""

from collections.abc import Callable, Mapping
from typing import Any

import rivers as rs
from dlt.extract import DltResource, DltSource

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
from rivers_dlt.definition.code_versions import code_version
from rivers_dlt.definition.sources import lineage
from rivers_dlt.definition.tables import Target, table_name

AssetDefFn = Callable[[DltResource], rs.AssetDef]


def output_def(resource: DltResource, **fields: Any) -> rs.AssetDef:
    """The default output of a resource, named `<source>_<resource>`, or `<resource>` when it is in no source.

    Args:
        resource: The dlt resource.
        fields: Arguments of `rivers.AssetDef`. Each replaces the default.
    """
    own, hint = resource.name, internals.hints_of(resource).get("table_name")
    defaults = {
        "name": "_".join(filter(None, (resource.source_name, own))),
        "kinds": ["dlt"],
        "metadata": {"dlt/resource": own, "dlt/table": hint if isinstance(hint, str) else own},
    }
    return rs.AssetDef(**(defaults | fields))


def define(
    source: DltSource, asset_def_fn: AssetDefFn, target: Target, *, links: bool = True
) -> dict[str, rs.AssetDef]:
    """The output of each selected resource, by the resource's name.

    With `links`, a transformer depends on its parent. rivers then shows it as stale after each step that has both,
    since it takes the versions of the inputs before the step. Without, it depends on what its ancestors depend on.
    """
    resources = source.selected_resources
    if not resources:
        raise ValueError(f"The source {source.name} has no selected resource, so there is nothing to load.")
    outputs = {name: kit.define_output(asset_def_fn, each, f"the resource {name}") for name, each in resources.items()}
    kit.check_names((f"the resource {name}", output) for name, output in outputs.items())
    for name, resource in resources.items():
        ancestors = [outputs[each.name] for each in lineage(resource)[1:] if each.name in outputs]
        parents = [each.name or "" for each in ancestors]
        tables = _tables(resource, target, outputs[name].metadata or {})
        tables |= {"dlt/parent": parents[0]} if parents else {}
        if not links:
            own = {dep.name for dep in outputs[name].deps}
            inherited = {dep.name: dep for each in ancestors for dep in each.deps if dep.name not in own}
            outputs[name].deps = [*outputs[name].deps, *inherited.values()]
        deps = parents[:1] if links else []
        kit.complete(outputs[name], metadata=tables, code_version=code_version(resource), deps=deps)
    return outputs


def _tables(resource: DltResource, target: Target, own: Mapping[str, str]) -> dict[str, str]:
    """What the resource writes, for IO handlers and for dbt's `sources_from`. `own` is the user's metadata."""
    dataset = own.get("table/schema") or target.dataset
    doubt = {} if dataset else {"table/unknown": "Give its DltSourceAssets the pipeline, as pipeline=."}
    if table := table_name(resource, target.schema):
        nested = target.schema.naming.PATH_SEPARATOR.join([own.get("table/name", table), "*"])
        return target.metadata(table) | {"table/pattern": f"{dataset or '*'}.{nested}"} | doubt
    if "table/pattern" in own or "table/name" in own:
        return {"table/schema": dataset} if dataset else {}
    advice = (
        f"A function chooses the tables of {resource.name}. List them in its asset_def_fn, as the metadata "
        f"`table/pattern`: one on each line, such as `{dataset or 'raw'}.events_*`."
    )
    return {"table/pattern": f"{dataset or '*'}.*", "table/unknown": advice}
