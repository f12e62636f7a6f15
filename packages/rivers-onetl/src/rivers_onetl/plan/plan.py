"""What a transfer of rows will read and write. It refuses whatever would destroy or skip rows."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from onetl.connection import Hive
from onetl.connection.db_connection.jdbc_connection import JDBCConnection
from onetl.db import DBReader, DBWriter
from onetl.file import FileDFReader, FileDFWriter
from onetl.hwm import Edge, Window
from onetl.strategy import BaseStrategy
from onetl.strategy.batch_hwm_strategy import BatchHWMStrategy

import rivers_integration_kit as kit
from rivers_onetl.compat import strategies
from rivers_onetl.definition.tables import folder_address, is_within, table_address, table_label
from rivers_onetl.plan.partitions import Limit, limited, limits_of, within

Reader = DBReader | FileDFReader
Writer = DBWriter | FileDFWriter


@dataclass(frozen=True)
class Plan:
    """The reader and the strategy are this run's own copies.

    Attributes:
        limits: What `partition_column` makes of the run's partitions.
        filters: Those of the limits that are not in the reader's query.
        null_filter: A `where` for the rows that the strategy would miss, because the mark's expression is NULL there.
        read_version: Equal for two transfers that read the same source in the same way.
    """

    reader: Any
    writer: Any
    strategy: Any
    files: list[Any] | None
    partitions: list[kit.Partition]
    limits: list[Limit]
    filters: list[Limit]
    null_filter: str | None
    read_version: str

    @functools.cached_property
    def address(self) -> kit.TableAddress | str:
        if isinstance(self.writer, DBWriter):
            return table_address(self.writer.connection, self.writer.target)
        return folder_address(self.writer.connection, self.writer.target_path)

    @property
    def target(self) -> str:
        is_table = isinstance(self.writer, DBWriter)
        return table_label(self.writer.connection, self.writer.target) if is_table else str(self.address)

    @property
    def target_name(self) -> str:
        """Without its server, whose address could hold a partition's key by chance."""
        return self.writer.target if isinstance(self.writer, DBWriter) else str(self.writer.target_path)

    @property
    def mode(self) -> str:
        return str(_options(self.writer).if_exists.value)

    @property
    def partition_by(self) -> list[str]:
        columns = getattr(_options(self.writer), "partition_by", None) or []
        return [columns] if isinstance(columns, str) else list(columns)

    @property
    def shows_partitions(self) -> bool:
        """Which of the target's partitions a row goes to can be told before the write. Iceberg hides that."""
        return isinstance(self.writer, FileDFWriter) or isinstance(self.writer.connection, Hive)

    @property
    def reader_has_hwm(self) -> bool:
        return bool(getattr(self.reader, "hwm", None))

    @property
    def has_position(self) -> bool:
        """Each row belongs to one read, by its mark or its partition. A plain snapshot's rows belong to every read."""
        return self.incremental or bool(self.limits)

    @property
    def batched(self) -> bool:
        return isinstance(self.strategy, BatchHWMStrategy)

    @property
    def incremental(self) -> bool:
        return strategies.is_incremental(self.strategy)

    @property
    def replaces(self) -> bool:
        return self.mode.startswith("replace_")

    @property
    def replaces_all(self) -> bool:
        return self.mode.startswith("replace_entire")

    @property
    def appends(self) -> bool:
        """It adds to what is there, or trusts it. Either is wrong after a write that broke off."""
        return self.mode == "append" or self.may_skip

    @property
    def may_skip(self) -> bool:
        return self.mode in ("ignore", "skip_entire_directory")

    def appending_writer(self) -> Any:
        """For the batches after the first, which would otherwise replace each other or fail on the first's table."""
        options = _options(self.writer)
        append = options.model_copy(update={"if_exists": type(options.if_exists)("append")})
        return self.writer.model_copy(update={"options": append})


def plan(
    context: kit.Context,
    reader: Reader,
    writer: Writer,
    strategy: BaseStrategy | None,
    partition_column: str | Mapping[str, str] | None,
    files: list[Any] | None,
) -> Plan:
    if not isinstance(reader, Reader) or not isinstance(writer, Writer):
        raise TypeError(
            "transfer() takes a DBReader or a FileDFReader, then a DBWriter or a FileDFWriter, not "
            f"{type(reader).__name__} and {type(writer).__name__}. File operations go to transfer_files()."
        )
    if files is not None and isinstance(reader, DBReader):
        raise ValueError("files= is for a FileDFReader, and this is a DBReader.")
    own_strategy, own_reader = strategies.fresh(strategy, reader)
    limits = limits_of(context, partition_column)
    own_reader, left = limited(own_reader, limits)
    if strategies.is_incremental(own_strategy) and getattr(own_strategy, "stop", None) is not None:
        # onETL would move the mark up to `stop`, past rows that have yet to arrive. Now it finds the last row itself.
        own_reader = within(own_reader, Window(own_reader.hwm.expression, stop_at=Edge(own_strategy.stop)))
        own_strategy.stop = None
    nulls = _null_filter(own_reader, own_strategy)
    read = kit.code_version(_sources(reader, files), str(getattr(reader, "where", None)))
    found = Plan(own_reader, writer, own_strategy, files, kit.partitions_of(context), limits, left, nulls, read)
    if objection := _objection(found):
        raise ValueError(f"Nothing was written to {found.target}: {objection}")
    return found


def _null_filter(reader: Any, strategy: Any) -> str | None:
    has_bounds = any(getattr(strategy, bound, None) is not None for bound in ("start", "stop"))
    if has_bounds or not getattr(reader, "hwm", None) or not isinstance(reader.connection, JDBCConnection | Hive):
        return None
    return " AND ".join(f"({each}\n)" for each in (reader.where, f"({reader.hwm.expression}) IS NULL") if each)


def _objection(plan: Plan) -> str | None:
    mode, strategy = f"if_exists={plan.mode!r}", type(plan.strategy).__name__
    replaces_all, limits = plan.replaces_all, plan.limits
    replaces_part = plan.replaces and not replaces_all and not _writes_whole_partitions(plan)
    if plan.incremental and (replaces_all or replaces_part):
        return f"{strategy} reads only new rows, and {mode} would delete the earlier ones. Use 'append'."
    if plan.batched and (replaces_part or plan.may_skip):
        return f"with {mode}, the batches of {strategy} would replace or skip each other. Use 'append'."
    if plan.incremental and any(len(limit.keys) > 1 for limit in limits):
        return "each partition has its own mark, so backfill them with rs.BackfillStrategy.multi_run()."
    unpartitioned = plan.replaces and isinstance(plan.writer, FileDFWriter) and not plan.partition_by
    keys = [limit.partition.key for limit in limits] or [partition.key for partition in plan.partitions]
    is_shared = not all(kit.names_partition(key, plan.target_name) for key in keys)
    if is_shared and plan.mode == "replace_overlapping_partitions" and not plan.shows_partitions:
        return (
            f"this run is of one partition, and in {type(plan.writer.connection).__name__} it cannot be told whether "
            f"{mode} would delete rows of the others. Use 'append' with partition_column=, or put the partition's key "
            "into the target's name."
        )
    if is_shared and (replaces_all or unpartitioned):
        return (
            f"this run is of one partition, and {mode} would delete the others. Put the partition's key into the "
            "target's name, or use 'append', or 'replace_overlapping_partitions' with a partition_by that no two "
            "partitions share."
        )
    sources = _sources(plan.reader, plan.files)
    if replaces_all and any(is_within(source.casefold(), str(plan.address).casefold()) for source in sources):
        return f"it is also the source or holds it, and {mode} would delete it before it is read."
    return None


def _writes_whole_partitions(plan: Plan) -> bool:
    """A read between two values of the column that the files are partitioned by never holds half a partition."""
    is_files = isinstance(plan.writer, FileDFWriter)  # a table has partitions of its own, whatever the options say
    return is_files and plan.reader_has_hwm and plan.reader.hwm.expression in plan.partition_by


def _sources(reader: Any, files: list[Any] | None) -> list[str]:
    if isinstance(reader, DBReader):
        return [str(table_address(reader.connection, reader.source))]
    paths = [PurePosixPath(reader.source_path or "", file) for file in files or [""]]
    return [folder_address(reader.connection, path) for path in paths if path.parts]


def _options(writer: Any) -> Any:
    return writer.options or writer.connection.WriteOptions()
