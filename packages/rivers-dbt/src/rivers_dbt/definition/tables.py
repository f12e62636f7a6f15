"""The metadata that says where a node's table is, and whose."""

import os
from collections.abc import Mapping
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.definition.node import meta_in, whole_meta
from rivers_dbt.definition.profile import ProfileTarget


def address_of(props: Mapping[str, Any]) -> kit.TableAddress:
    return kit.TableAddress(props.get("identifier") or props["alias"], props["schema"], props["database"])


def table_metadata(props: Mapping[str, Any], manifest: Manifest, target: ProfileTarget) -> dict[str, str]:
    address = address_of(props)
    metadata = address.metadata(duckdb=manifest.adapter == "duckdb")
    about = {"table/description": props.get("description"), "table/owner": owner_of(props, manifest)}
    metadata |= {key: text for key, text in about.items() if text}
    if props["config"].get("materialized") == "view":
        metadata["table/view"] = "true"
    if manifest.adapter == "duckdb" and (why := _out_of_reach(props, target)):
        # Without these keys DuckDBIOHandler would fall back on the asset's name, and could find another table.
        metadata["duckdb/schema"] = f"{address.database}.{address.schema} ({why})"
    return metadata


def owner_of(props: Mapping[str, Any], manifest: Manifest) -> str | None:
    group = manifest.groups.get(props.get("group") or props["config"].get("group") or "", {})
    owners = (meta_in(props).owner, whole_meta(props).get("owner"), props.get("owner"), group.get("owner"))
    return next(filter(None, map(_as_text, owners)), None)


def _as_text(owner: object) -> str:
    if isinstance(owner, dict):
        return _as_text(owner.get("name") or owner.get("email"))
    return ", ".join(map(_as_text, owner)) if isinstance(owner, list) else str(owner or "")


def _out_of_reach(props: Mapping[str, Any], target: ProfileTarget) -> str | None:
    """Why `DuckDBIOHandler`, which opens the target's own file, cannot read the node."""
    config, database, main = props["config"], props["database"] or "", target.main_database()
    if database == "memory" and main != "memory":
        return "in dbt's memory"
    if database.casefold() != main.casefold() if main else config.get("database"):
        return "in an attached database"
    if config.get("materialized") == "external":
        place = str(config.get("location") or target.settings.get("external_root") or ".")
        if not os.path.isabs(place) and "://" not in place and not target.project_dir.samefile("."):
            return "in a file whose path is relative to the dbt project"
    return None
