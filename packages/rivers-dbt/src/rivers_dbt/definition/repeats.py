"""What building a node again does to its rows. Whatever is not known counts as the worse case."""

from collections.abc import Mapping
from typing import Any

_REBUILT = ("table", "view", "seed", "snapshot", "materialized_view", "dynamic_table", "external", "table_function")
_BY_KEY = ("merge", "delete+insert")
_BY_PARTITION = ("insert_overwrite", "microbatch")
# For each adapter whose materialization was read: whether it replaces by `unique_key` when no strategy is named.
_DEFAULT_USES_KEY = {
    **dict.fromkeys(("bigquery", "databricks", "duckdb", "postgres", "redshift", "snowflake"), True),
    **dict.fromkeys(("spark", "trino"), False),
}


def only_adds(config: Mapping[str, Any]) -> bool:
    """Whether the table can change only through rows that the main statement inserts or merges."""
    return (
        config["materialized"] == "incremental"
        and (config.get("incremental_strategy") or "default") in ("default", "append", *_BY_KEY)
        and config.get("on_schema_change") in (None, "ignore", "fail")
        and not any(config.get(key) for key in ("pre-hook", "post-hook", "sql_header"))
    )


def may_append(config: Mapping[str, Any], adapter: str) -> bool:
    """Whether building it twice can add its rows twice."""
    if config["materialized"] in _REBUILT:
        return False
    if config["materialized"] != "incremental" or adapter not in _DEFAULT_USES_KEY:
        return True
    strategy = config.get("incremental_strategy") or "default"
    by_key = strategy in _BY_KEY or (strategy == "default" and _DEFAULT_USES_KEY[adapter])
    # A predicate hides rows of the table from the match, and those are then inserted again.
    has_key = config.get("unique_key") and not (config.get("incremental_predicates") or config.get("predicates"))
    return not (strategy in _BY_PARTITION or (by_key and has_key))
