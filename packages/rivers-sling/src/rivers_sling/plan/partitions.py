"""Makes a load read exactly its partition, and refuses one that would harm the others."""

import re
from collections.abc import Mapping
from datetime import datetime, time
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.definition.tables import resolve_object
from rivers_sling.plan import arguments
from rivers_sling.plan.loads import Load, Route

_PARTITION_VARIABLE = re.compile(r"\{(partition_(?:key|start|end))\}")
_WHERE_IN_SQL = re.compile(r"\{where_(cond|and|clause)\}")
_SLINGS_WINDOW = "{incremental_where_cond}"
_BEFORE_END = " < '{partition_end}'"


def partition_variables(value: Any) -> set[str]:
    """The names of the partition's variables that a value uses."""
    return set(_PARTITION_VARIABLE.findall(str(value)))


def partition_values(partition: kit.Partition | None) -> dict[str, str]:
    if partition is None:
        return {}
    values = {"partition_key": partition.key}
    if partition.start and partition.end:
        # As text, in SQLite, `2024-03-01` sorts before `2024-03-01 00:00:00`. So whole days go without a time.
        whole_days = partition.start.time() == partition.end.time() == time()

        def spell(instant: datetime) -> str:
            return str(instant.date() if whole_days else instant)

        values |= {"partition_start": spell(partition.start), "partition_end": spell(partition.end)}
    return values


def for_partition(load: Load, values: Mapping[str, str], route: Route, *, several: bool = False) -> Load:
    """The load that reads exactly this partition.

    Args:
        load: A load whose settings may hold the partition's variables.
        values: The value of each of those variables. Empty in a run without a partition.
        route: Its ends.
        several: The window spans several partitions.
    """
    if load.mode == "backfill" and "partition_end" in values:
        load = _half_open(load)
    used = partition_variables([load.name, {**load.settings, "description": None}])
    if not used:
        return load
    if missing := sorted(used - values.keys()):
        why = "its partitions are not windows of time" if values else "the run has no partition. Set partitions_def="
        raise ValueError(f"it uses {{{missing[0]}}}, but {why}")
    if several and ("partition_key" in used or partition_variables([load.name, load.template])):
        raise ValueError("it names one partition, and this run has several. Use rs.BackfillStrategy.multi_run()")
    if partition_variables([load.name, load.source_options, *map(load.settings.get, ("sql", "where", "files"))]):
        load = _one_slice(load, values["partition_key"], route)
    return arguments.in_load(load, values, route)


def _half_open(load: Load) -> Load:
    """Sling's backfill range includes its end, which belongs to the next partition."""
    window = load.source_options.get("range") or "{partition_start},{partition_end}"
    load = load.having(source_options={**load.source_options, "range": window})
    if not str(window).rstrip().endswith("{partition_end}"):
        return load
    if sql := load.settings.get("sql"):  # where Sling does not fill in `{update_key}`
        if _SLINGS_WINDOW not in sql and not partition_variables(sql):
            raise ValueError(f"its `sql` has no {_SLINGS_WINDOW}, so every partition would load all rows")
        condition = f"({_SLINGS_WINDOW} and {load.settings.get('update_key')}{_BEFORE_END})"
        return load.having(sql=sql.replace(_SLINGS_WINDOW, condition))
    where, condition = load.settings.get("where"), "{update_key}" + _BEFORE_END
    return load.having(where=f"({where}\n) and {condition}" if where else condition)


def _one_slice(load: Load, key: str, route: Route) -> Load:
    """Check a load that reads only a part of its source."""
    sql = load.settings.get("sql")
    ignored = route.source.is_files or (sql and not _WHERE_IN_SQL.search(sql))
    if ignored and partition_variables(load.settings.get("where")):
        raise ValueError(
            "Sling ignores `where` for a file and for an `sql` stream, so every partition would load all rows. "
            "Put the condition into `sql`"
        )
    # `{stream_table}` turns all keys in other scripts than Latin into the same underscore.
    target = resolve_object(load.template, load.name, route.variables) if key.isascii() else load.template
    shared = not partition_variables(target.lower())
    if shared and (load.replaces or route.target.is_files):
        raise ValueError(
            f"it reads one partition, and mode {load.mode} would replace {load.template}, which holds the others too. "
            "Put {partition_key} into `object`, or load a table in mode incremental with a primary_key"
        )
    if shared and load.target_options.get("delete_missing"):
        raise ValueError("it reads one partition, so delete_missing would delete the rows of the others. Remove it")
    if shared and load.resumes:
        # Sling would skip all rows up to the table's highest key, and so every partition but the latest.
        if not load.settings.get("primary_key"):
            raise ValueError("it reads one partition in mode incremental, which needs a primary_key to merge on")
        return load.having(update_key="")
    return load
