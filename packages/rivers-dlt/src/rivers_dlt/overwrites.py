"""Refuses loads that would wipe rows which they do not bring back."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from dlt.extract import DltResource

from rivers_dlt import internals
from rivers_dlt.errors import Refused


def disposition_of(resource: DltResource) -> str | None:
    """`append`, `replace`, `merge`, `skip`, or a merge strategy such as `scd2`. None when the rows choose it."""
    hint: Any = internals.hints_of(resource).get("write_disposition") or "append"
    if isinstance(hint, Mapping):
        hint = hint.get("strategy") or hint.get("disposition") or "append"
    return None if callable(hint) else str(hint)


def disposition_of_table(table: Mapping[str, Any]) -> str:
    disposition: str = table.get("write_disposition") or "append"
    return (table.get("x-merge-strategy") or disposition) if disposition == "merge" else disposition


def is_named_in(key: str, *names: str | None) -> bool:
    """Whether a table, dataset or pipeline is the partition's own."""

    def words(text: str) -> str:
        return "_" + re.sub(r"[\W_]+", "_", text.lower()).strip("_") + "_"

    return any(words(key) in words(name) for name in names if name)


def overwrites(disposition: str | None, *, has_merge_key: bool) -> bool:
    """Without a merge key, scd2 retires every row that the load does not hold."""
    return disposition == "replace" or (disposition == "scd2" and not has_merge_key)


def check(resource: str, table: str, dataset: str | None, partition: str | None, absent: Collection[str]) -> None:
    """Raise unless the resource may overwrite the table.

    Args:
        resource: The resource's name.
        table: The table that it overwrites.
        dataset: The table's dataset.
        partition: The run's partition key.
        absent: The table's other writers whose rows this load would not bring back.
    """
    if partition is not None and not is_named_in(partition, table, dataset):
        raise Refused(
            f"{resource} overwrites all of {table}, so a run of {partition} would wipe the other partitions. "
            'Use write_disposition="merge", with a primary_key or with the partition\'s column as merge_key.',
            resource,
        )
    if absent:
        raise Refused(
            f"{resource} overwrites all of {table}, which would wipe the rows of {', '.join(sorted(absent))}. "
            'Let them all replace it and select them together, or use write_disposition="merge".',
            resource,
        )
