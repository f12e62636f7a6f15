"""What building a node again does to its rows. Whatever is not known counts as the worse case.

The facts come from each adapter's own materializations.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from rivers_dbt.definition.manifest import Entry, Manifest

_REBUILT = ("table", "view", "seed", "snapshot", "materialized_view", "dynamic_table", "external", "table_function")
_MERGES = ("merge", "delete+insert")
# The strategies that replace the rows with the same `unique_key`.
_BY_KEY = {
    **dict.fromkeys(("databricks", "duckdb", "postgres", "redshift", "snowflake"), ("default", *_MERGES)),
    "bigquery": ("default", "merge"),
    "clickhouse": ("default", "legacy", "delete+insert", "delete_insert", "microbatch"),
    "spark": ("merge",),
    "trino": _MERGES,
}
# The strategies that replace the partitions or the batch that they write.
_BY_PARTITION = {
    **dict.fromkeys(("bigquery", "databricks", "snowflake", "spark"), ("insert_overwrite", "microbatch")),
    **dict.fromkeys(("duckdb", "postgres", "redshift", "trino"), ("microbatch",)),
    "clickhouse": ("insert_overwrite",),
}
# These keep old rows from being replaced, but not new ones from being inserted. `partitions` is BigQuery's.
_NARROWING = ("incremental_predicates", "predicates", "partitions", "inserts_only")
# Here a model is one transaction. Elsewhere its insert is committed at once, and ClickHouse keeps half of one.
_ATOMIC = ("duckdb", "postgres")
_MATERIALIZATION = re.compile(r"materialization_(\w+)_[a-z]+")
_STRATEGY = re.compile(r"(\w+__)?get_(incremental_\w+|merge|delete_insert_merge|insert_overwrite\w*)_sql")


def only_adds(config: Mapping[str, Any]) -> bool:
    """Whether the table can change only through rows that the main statement inserts or merges."""
    return (
        config["materialized"] == "incremental"
        and (config.get("incremental_strategy") or "default") in ("default", "append", *_MERGES)
        and config.get("on_schema_change") in (None, "ignore", "fail")
        and not any(config.get(key) for key in ("pre-hook", "post-hook", "sql_header"))
    )


def is_batched(config: Mapping[str, Any]) -> bool:
    return config.get("materialized") == "incremental" and config.get("incremental_strategy") == "microbatch"


def may_append(config: Mapping[str, Any], adapter: str) -> bool:
    """Whether building it twice can add its rows twice."""
    kind = config["materialized"]
    if (adapter, kind) == ("clickhouse", "materialized_view"):  # it can fill a table that is not its own
        return True
    if (adapter, kind) == ("spark", "seed"):  # dropping an external table leaves its files
        return bool(config.get("location_root"))
    if kind != "incremental":
        return kind not in _REBUILT
    strategy = config.get("incremental_strategy") or "default"
    by_key = strategy in _BY_KEY.get(adapter, ()) and config.get("unique_key")
    return any(map(config.get, _NARROWING)) or not (by_key or strategy in _BY_PARTITION.get(adapter, ()))


def fails_late(config: Mapping[str, Any], adapter: str) -> bool:
    """Whether it can fail after its rows were committed."""
    is_atomic = adapter in _ATOMIC and config["materialized"] in ("incremental", *_REBUILT)
    return not is_atomic or any(config.get(key) for key in ("post-hook", "grants", "persist_docs"))


def key_tests(config: Mapping[str, Any], tests: Iterable[Entry]) -> tuple[str, ...]:
    """Those of its tests that fail for a null in the `unique_key`. Such a row matches none, and is inserted again."""
    key = config.get("unique_key") if config["materialized"] in ("incremental", "snapshot") else None
    columns = {column.strip(' "`').casefold() for column in (key.split(",") if isinstance(key, str) else key or ())}
    return tuple(test.unique_id for test in tests if columns and test.not_null.strip('"`').casefold() in columns)


def rewritten(manifest: Manifest) -> set[str]:
    """The materializations that the project has changed with macros of its own. Nothing is known of those."""
    names = [macro.name for macro in manifest.macros.values() if macro.package == manifest.project]
    kinds = {found[1] for found in map(_MATERIALIZATION.fullmatch, names) if found}
    return kinds | {"incremental"} if any(map(_STRATEGY.fullmatch, names)) else kinds
