"""The metadata that says where a node's table is."""

import os
from collections.abc import Mapping
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.definition.profile import ProfileTarget


def table_metadata(props: Mapping[str, Any], manifest: Manifest, target: ProfileTarget) -> dict[str, str]:
    """Where the node's table is."""
    database, schema, table = props["database"], props["schema"], props.get("identifier") or props["alias"]
    metadata = kit.table_metadata(schema, table, database=database, duckdb=manifest.adapter == "duckdb")
    if manifest.adapter == "duckdb" and (why := _out_of_reach(props, target)):
        # Without these keys DuckDBIOHandler would fall back on the asset's name, and could find another table.
        metadata["duckdb/schema"] = f"{database}.{schema} ({why})"
    return metadata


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
