"""Asks the target which rows it holds."""

import functools
import operator
import re
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from onetl.db import DBReader
from onetl.file import FileDFReader, FileDFWriter

import rivers_integration_kit as kit
from rivers_onetl.compat import strategies
from rivers_onetl.errors import CannotTell, OnetlError, reason_of
from rivers_onetl.plan.plan import Plan

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame

# onETL has no call that asks whether a target exists, and each database says no in its own words.
_ABSENT = re.compile(
    r"(relation|table|view|path)\b.*\b(does not|doesn't) exist|(PATH|VIEW)_NOT_FOUND|Invalid object name|UNKNOWN_TABLE",
    re.IGNORECASE,
)


def missing_rows(plan: Plan, source: "DataFrame", batch: "DataFrame") -> "DataFrame | None":
    """The rows of the batch that the target lacks, or None if it has no rows. `source` is the batch as it was read.

    Raises:
        CannotTell: Rows that arrived earlier cannot be recognised.
    """
    batch = batch.localCheckpoint()  # so that the rows which are compared are those which are written
    try:
        there = _target(plan, batch)
        if there is not None and plan.may_skip:
            raise CannotTell(f"if_exists={plan.mode!r} would take what is there for the whole")
        if there is None or there.isEmpty():
            return None
        for name in _position_columns(plan, source, batch):
            there = there.where(_in_range(batch, name))
        there = there.localCheckpoint()
        if not there.subtract(batch).isEmpty():
            raise CannotTell("the target's rows in that range are not those that this run would write")
        return batch.exceptAll(there).repartition(max(1, min(batch.rdd.getNumPartitions(), 200)))
    except CannotTell:
        raise
    except Exception as error:
        raise CannotTell(f"the target could not be compared ({reason_of(error)})") from error


def _position_columns(plan: Plan, source: "DataFrame", batch: "DataFrame") -> list[str]:
    """The columns by which a row belongs to this read and to no other. An equal row elsewhere may be another's."""
    if not plan.has_position:
        raise CannotTell("this append has neither a mark nor a partition_column")
    names = [limit.column for limit in plan.limits] + ([plan.reader.hwm.expression] if plan.reader_has_hwm else [])
    for name in names:
        if not (_has(source, name) and _has(batch, name)):
            raise CannotTell(f"{name} is not a column of the target")
        read, written = (frame.select(_column(name).cast("string")) for frame in (source, batch))
        if not written.subtract(read).isEmpty():
            raise CannotTell(f"transform changes the values of {name}")
    return names


def _in_range(batch: "DataFrame", name: str) -> "Column":
    from pyspark.sql import functions

    column = _column(name)
    low, high = batch.agg(functions.min(column), functions.max(column)).collect()[0]
    if not isinstance(low, datetime):
        return column.between(low, high)
    # A target that keeps times less finely may have moved a row out of the range.
    rounded = [low.replace(microsecond=low.microsecond // step * step) for step in (1000, 1_000_000)]
    rounded += [high + timedelta(microseconds=-high.microsecond % step) for step in (1000, 1_000_000)]
    return column.between(low, high) | column.isin(rounded)


def check_overlap(plan: Plan, batch: "DataFrame", earlier: Collection[str]) -> list[str]:
    """Refuse to replace another partition's rows, or to leave old ones. Gives Spark's partitions that get a row.

    `earlier` are those that the last run of the asset's partition gave a row.
    """
    from pyspark.sql import functions as sql

    if not plan.shows_partitions:
        return []
    there = _target(plan, batch)
    is_known = there is None or isinstance(plan.writer, FileDFWriter)
    names = plan.partition_by if is_known else _hive_partition_columns(plan.writer)
    pieces = [sql.concat_ws("=", sql.lit(name), _column(name).cast("string")) for name in names]
    folder = sql.concat_ws("/", sql.lit(plan.target_name), *pieces)
    folders = sorted(row[0] for row in batch.select(folder).distinct().collect())
    if there is None:
        return folders
    # A row is this run's own if its values say so. Where they were not kept, its folder must bear the key.
    own = [limit.condition() for limit in plan.limits if _has(batch, limit.column)]
    unkept = [limit.keys for limit in plan.limits if not _has(batch, limit.column)]
    for keys in unkept if plan.limits else [[partition.key for partition in plan.partitions]]:
        named = [each for each in (*folders, *earlier) if any(kit.names_partition(key, each) for key in keys)]
        own.append(folder.isin(named))
    is_own = functools.reduce(operator.and_, own).eqNullSafe(True)
    if shared := there.where(folder.isin(folders) & ~is_own).select(folder).first():
        raise OnetlError(
            f"Nothing was written: if_exists={plan.mode!r} would delete {shared[0]}, which may hold rows of other "
            "partitions than this run's. Partition the target at least as finely as the asset, give "
            "partition_column=, and keep that column in the target."
        )
    skipped = sorted(set(earlier) - set(folders))
    if skipped and (stale := there.where(folder.isin(skipped) & is_own).select(folder).distinct().collect()):
        raise OnetlError(
            f"Nothing was written: the source no longer has rows for {', '.join(sorted(row[0] for row in stale))}, "
            f"and if_exists={plan.mode!r} would keep the old ones. Delete those, and run again."
        )
    return folders


def _hive_partition_columns(writer: Any) -> list[str]:
    return [column.name for column in writer.connection.spark.catalog.listColumns(writer.target) if column.isPartition]


def exists(plan: Plan, like: "DataFrame") -> bool:
    """False also when the target cannot be read, as by a login that may only write."""
    try:
        return _open(plan, like) is not None
    except Exception:
        return False


def _target(plan: Plan, like: "DataFrame") -> "DataFrame | None":
    """The target's rows, with the columns and types of `like`. None if it does not exist."""
    if (frame := _open(plan, like)) is None:
        return None
    return frame.select(*(_column(field.name).cast(field.dataType).alias(field.name) for field in like.schema.fields))


def _open(plan: Plan, like: "DataFrame") -> "DataFrame | None":
    writer = plan.writer
    if isinstance(plan.writer, FileDFWriter):
        place = {"connection": writer.connection, "format": writer.format, "source_path": writer.target_path}
        reader: Any = FileDFReader(**place, df_schema=like.schema)
    else:
        reader = DBReader(connection=writer.connection, source=writer.target)
    try:
        with strategies.in_force(None, None):
            frame: DataFrame = reader.run()
    except Exception as error:
        if _ABSENT.search(reason_of(error)):
            return None
        raise
    return frame


def _has(frame: "DataFrame", name: str) -> bool:
    return name.strip('"`').casefold() in map(str.casefold, frame.columns)


def _column(name: str) -> "Column":
    from pyspark.sql.functions import col

    return col("`{}`".format(name.strip('"`').replace("`", "``")))
