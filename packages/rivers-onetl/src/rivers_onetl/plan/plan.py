"""What a transfer of rows will read and write. It refuses whatever would destroy or skip rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from onetl.db import DBReader, DBWriter
from onetl.file import FileDFReader, FileDFWriter
from onetl.hwm import Edge, Window
from onetl.strategy import BaseStrategy
from onetl.strategy.batch_hwm_strategy import BatchHWMStrategy

import rivers_integration_kit as kit
from rivers_onetl.compat import strategies
from rivers_onetl.definition.tables import table_address
from rivers_onetl.plan import partitions
from rivers_onetl.run.run import folder_address, is_within

Reader = DBReader | FileDFReader
Writer = DBWriter | FileDFWriter


@dataclass(frozen=True)
class Plan:
    """The reader and the strategy are this run's own copies. `limits` are those that are not in the reader's query."""

    reader: Any
    writer: Any
    strategy: Any
    files: list[Any] | None
    limits: list[partitions.Limit]
    per_partition: bool
    target: str
    mode: str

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
    limits = partitions.limits_of(context, partition_column)
    own_reader, left = partitions.limited(own_reader, limits)
    if strategies.is_incremental(own_strategy) and getattr(own_strategy, "stop", None) is not None:
        # onETL would move the mark up to `stop`, past rows that have yet to arrive. Now it finds the last row itself.
        own_reader = partitions.within(own_reader, Window(own_reader.hwm.expression, stop_at=Edge(own_strategy.stop)))
        own_strategy.stop = None
    if isinstance(writer, DBWriter):
        target = table_address(writer.connection, writer.target)
    else:
        target = folder_address(writer.connection, writer.target_path)
    found = Plan(own_reader, writer, own_strategy, files, left, bool(limits), target, _options(writer).if_exists.value)
    if objection := _objection(found, limits):
        raise ValueError(f"Nothing was written to {target}: {objection}")
    return found


def _objection(plan: Plan, limits: list[partitions.Limit]) -> str | None:
    mode, strategy = f"if_exists={plan.mode!r}", type(plan.strategy).__name__
    replaces_all = plan.mode.startswith("replace_entire")
    replaces_part = plan.replaces and not replaces_all and not _writes_whole_partitions(plan)
    if plan.incremental and (replaces_all or replaces_part):
        return f"{strategy} reads only new rows, and {mode} would delete the earlier ones. Use 'append'."
    if plan.batched and (replaces_part or plan.may_skip):
        return f"with {mode}, the batches of {strategy} would replace or skip each other. Use 'append'."
    if plan.incremental and any(len(limit.keys) > 1 for limit in limits):
        return "each partition has its own mark, so backfill them with rs.BackfillStrategy.multi_run()."
    unpartitioned = plan.replaces and isinstance(plan.writer, FileDFWriter) and not plan.writer.options.partition_by
    own_name = plan.writer.target if isinstance(plan.writer, DBWriter) else str(plan.writer.target_path)
    if (replaces_all or unpartitioned) and not all(limit.is_named_in(own_name) for limit in limits):
        return (
            f"this run reads one partition, and {mode} would delete the others. Put the partition's key into the "
            "target's name, or use 'append', or 'replace_overlapping_partitions' with a partition_by that no two "
            "partitions share."
        )
    if replaces_all and any(is_within(source.casefold(), plan.target.casefold()) for source in _sources(plan)):
        return f"it is also the source or holds it, and {mode} would delete it before it is read."
    return None


def _writes_whole_partitions(plan: Plan) -> bool:
    """A read between two values of the column that the files are partitioned by never holds half a partition."""
    if not isinstance(plan.writer, FileDFWriter) or not getattr(plan.reader, "hwm", None):
        return False
    columns = plan.writer.options.partition_by or []
    return plan.reader.hwm.expression in ([columns] if isinstance(columns, str) else columns)


def _sources(plan: Plan) -> list[str]:
    reader = plan.reader
    if isinstance(reader, DBReader):
        return [table_address(reader.connection, reader.source)]
    paths = [PurePosixPath(reader.source_path or "", file) for file in plan.files or [""]]
    return [folder_address(reader.connection, path) for path in paths if path.parts]


def _options(writer: Any) -> Any:
    return writer.options or writer.connection.WriteOptions()
