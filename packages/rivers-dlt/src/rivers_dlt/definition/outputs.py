"""A source's resources as outputs: names, lineage, and where each table is."""

from collections.abc import Callable
from typing import Any

import rivers as rs
from dlt import Pipeline
from dlt.extract import DltResource, DltSource

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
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


def define(source: DltSource, asset_def_fn: AssetDefFn, pipeline: Pipeline | None) -> dict[str, rs.AssetDef]:
    """The output of each selected resource, by the resource's name."""
    resources = source.selected_resources
    if not resources:
        raise ValueError(f"The source {source.name} has no selected resource, so there is nothing to load.")
    outputs = {name: asset_def_fn(resource) for name, resource in resources.items()}
    for name, output in outputs.items():
        if not isinstance(output, rs.AssetDef):
            raise TypeError(f"asset_def_fn must return an AssetDef, but gave {output!r} for {name}.")
    kit.check_names((f"the resource {name}", output) for name, output in outputs.items())
    target = Target.declared(pipeline, source.schema)
    for name, resource in resources.items():
        parents = [outputs[each.name].name or "" for each in lineage(resource)[1:] if each.name in outputs]
        table = table_name(resource, target.schema)
        kit.complete(outputs[name], metadata=target.metadata(table) if table else None, deps=parents[:1])
    return outputs
