"""Exposures, such as dashboards, as assets downstream of the tables that they read."""

from collections.abc import Iterator, Mapping
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.definition.node import meta_in
from rivers_dbt.definition.tables import owner_of


def exposure_output(props: Mapping[str, Any], manifest: Manifest, assets: Mapping[str, list[str]]) -> rs.AssetDef:
    """`assets` has the names for each table and source of the project, by unique id."""
    meta, name = meta_in(props), props["name"]
    metadata = {
        "dbt/unique_id": props["unique_id"],
        "dbt/url": props.get("url"),
        "table/description": props.get("description"),
        "table/owner": owner_of(props, manifest),
        "table/none": "true",
    }
    is_taken = any(name in names for names in assets.values())
    output = rs.AssetDef(
        meta.name or (f"{name}_exposure" if is_taken else name),
        group=meta.group,
        tags=props.get("tags") or None,
        kinds=["dbt", props["type"]],
        metadata={key: value for key, value in metadata.items() if value},
    )
    read = [name for key in _read(props["depends_on"].get("nodes", []), manifest) for name in assets.get(key, ())]
    return kit.complete(output, deps=[*read, *([meta.deps] if isinstance(meta.deps, str) else meta.deps)])


def _read(unique_ids: list[str], manifest: Manifest) -> Iterator[str]:
    """Also through metrics and ephemeral models."""
    for key in unique_ids:
        yield key
        if key in manifest.semantics:
            yield from _read(manifest.semantics[key].parents, manifest)
        elif key in manifest.entries and not manifest.is_table(key):
            yield from (entry.unique_id for entry in manifest.reads(key))


def confirm_inputs(context: kit.Context) -> Iterator[rs.Materialization]:
    """Only a materialization tells rivers which inputs an asset has. An observation leaves it stale for ever."""
    reason = "nothing was written or refreshed: this only notes which data the exposure's inputs hold now"
    yield rs.Materialization(output_name=context.output_selection[0], metadata={"reason": reason})
