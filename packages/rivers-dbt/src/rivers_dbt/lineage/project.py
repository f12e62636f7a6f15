"""From a project's files to its column lineage."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from rivers_dbt.definition.dialects import dialect_of
from rivers_dbt.lineage.cache import Cache
from rivers_dbt.lineage.catalog import tables_in
from rivers_dbt.lineage.compiling import Compiled, compile_project
from rivers_dbt.lineage.graph import ColumnLineage
from rivers_dbt.lineage.linking import Table, link
from rivers_dbt.run.cache_dir import cache_dir
from rivers_dbt.run.settings import Settings

CACHE = "rivers-lineage.json"


def column_lineage(settings: Settings, *, run_queries: bool = False) -> ColumnLineage:
    compiled = compile_project(settings, run_queries=run_queries)
    cache = Cache(cache_dir(settings.project_dir / settings.target_dir) / CACHE, dialect_of(compiled.manifest.adapter))
    lineage = link(list(tables_of(compiled)), cache.trace)
    cache.save()
    return lineage


def tables_of(compiled: Compiled) -> Iterator[Table]:
    manifest = compiled.manifest
    nodes = tables_in(manifest)
    names = _names(nodes)
    for key, props in nodes.items():
        sql, fault = None, None
        if props["resource_type"] in ("model", "snapshot") and not manifest.entries[key].is_foreign:
            if props.get("language", "sql") != "sql":
                fault = "it is a Python model"
            elif key in compiled.left_out or key not in compiled.sql:
                fault = compiled.left_out.get(key, "dbt gave no compiled SQL for it")
            else:
                sql = (
                    _as_snapshot(compiled.sql[key], props)
                    if props["resource_type"] == "snapshot"
                    else compiled.sql[key]
                )
        yield Table(
            name=names[key],
            written=props.get("relation_name") or "",
            columns=compiled.columns.get(key),
            declared=list(props.get("columns") or ()),
            reads=sorted(names[each.unique_id] for each in manifest.reads(key) if each.unique_id in names),
            sql=sql,
            fault=fault,
        )


def _names(nodes: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The package is part of a name only where two tables would have the same."""
    names = {}
    for key, props in nodes.items():
        name = f"{props['source_name']}.{props['name']}" if props["resource_type"] == "source" else props["name"]
        names[key] = name if props.get("version") is None else f"{name}_v{props['version']}"
    counts = collections.Counter(names.values())
    return {key: name if counts[name] == 1 else f"{nodes[key]['package_name']}.{name}" for key, name in names.items()}


def _as_snapshot(sql: str, props: Mapping[str, Any]) -> str:
    """A snapshot's query, with the columns that dbt adds to it."""
    config = props["config"]
    key, checked, updated_at = config["unique_key"], config.get("check_cols"), config.get("updated_at") or "null"
    keys = [key] if isinstance(key, str) else key
    added = dict.fromkeys(("dbt_updated_at", "dbt_valid_from", "dbt_valid_to"), updated_at)
    added = {"dbt_scd_id": f"coalesce({', '.join([*keys, updated_at])})", **added}
    if config.get("hard_deletes") == "new_record":
        added["dbt_is_deleted"] = "null"
    renamed = config.get("snapshot_meta_column_names") or {}
    columns = ", ".join(f"{value} as {renamed.get(name) or name}" for name, value in added.items())
    compared = ", ".join([*keys, updated_at, *(checked if isinstance(checked, list) else ())])
    return f"select *, {columns} from ({sql}\n) as snapshot_query where coalesce({compared}) is null"
