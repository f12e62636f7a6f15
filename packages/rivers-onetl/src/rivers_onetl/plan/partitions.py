"""Limits a read to the run's partition."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import rivers as rs
from onetl.connection.db_connection.dialect_mixins import NotSupportWhere
from onetl.db import DBReader
from onetl.hwm import Edge, Window

import rivers_integration_kit as kit

if TYPE_CHECKING:
    from pyspark.sql import Column


@dataclass(frozen=True)
class Limit:
    """One column's share of a partition: a window of time if `partition` has one, or else any of `keys`."""

    column: str
    partition: kit.Partition
    keys: list[str]

    def condition(self) -> "Column":
        """Spark passes the values as literals, and pushes the filter down to the source."""
        from pyspark.sql.functions import col, lit

        column = col(self.column)
        if self.partition.start is None:
            return column.isin(self.keys)
        # As text, so that the session's time zone applies to the bounds as it does to the column.
        start, end = (lit(str(bound)).cast("timestamp") for bound in (self.partition.start, self.partition.end))
        return (column >= start) & (column < end)


def limits_of(context: kit.Context, columns: str | Mapping[str, str] | None) -> list[Limit]:
    if columns is None:
        return []
    if context.partition is None:
        raise ValueError("partition_column= needs a partitioned run. Give the asset a partitions_def.")
    definition = context.partition.definition
    if isinstance(definition, rs.PartitionsDefinition.Multi):
        dimensions = dict(definition.dimensions)
        if isinstance(columns, str) or set(columns) != set(dimensions):
            example = dict.fromkeys(dimensions, "<column>")
            raise ValueError(f"This partition has dimensions, so name a column for each: partition_column={example}.")
        kit.partition_of(context)  # refuses several
        key: Any = context.partition.keys[0]
        return [_dimension(columns[name], key.keys[name], inner) for name, inner in dimensions.items()]
    if not isinstance(columns, str):
        raise ValueError("This partition has no dimensions, so partition_column= is the name of one column.")
    partitions = kit.partitions_of(context)
    keys = [partition.key for partition in partitions]
    whole = kit.partition_of(context) if partitions[0].start else None
    return [Limit(columns, whole or kit.Partition(", ".join(keys)), keys)]


def _dimension(column: str, keys: list[str], definition: rs.PartitionsDefinition) -> Limit:
    if len(keys) > 1:
        raise ValueError(f"This run has several keys for {column}. Backfill them with rs.BackfillStrategy.multi_run().")
    window = rs.PartitionContext([rs.PartitionKey.single(keys)], definition).time_window()
    return Limit(column, kit.Partition(keys[0], *(window or ())), keys)


def limited(reader: Any, limits: list[Limit]) -> tuple[Any, list[Limit]]:
    """The reader with the windows of time in its query, and the limits that are left for Spark.

    A key never goes into the query, because onETL's dialects do not quote text.
    """
    left = []
    for limit in limits:
        start, end = limit.partition.start, limit.partition.end
        if start and isinstance(reader, DBReader) and not isinstance(reader.connection.dialect, NotSupportWhere):
            reader = within(reader, Window(limit.column, Edge(start), Edge(end, including=False)))
        else:
            left.append(limit)
    return reader, left


def within(reader: DBReader, window: Window) -> DBReader:
    where = reader.connection.dialect.apply_window(reader.where, window)
    if isinstance(where, list):
        where = " AND ".join(f"({condition}\n)" for condition in where)  # a condition may end in a `--` comment
    return reader.model_copy(update={"where": where})
