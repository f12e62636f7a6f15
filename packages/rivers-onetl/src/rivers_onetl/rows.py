"""Runs a transfer of rows: read, transform, write, and only then move the mark."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from onetl.connection.db_connection.jdbc_connection import JDBCConnection
from onetl.db import DBReader
from onetl.file import FileDFWriter

import rivers_integration_kit as kit
from rivers_onetl import strategies
from rivers_onetl.jobs import Jobs, RowCounter
from rivers_onetl.marks import Owner
from rivers_onetl.plan import Plan
from rivers_onetl.step import Result, Step
from rivers_onetl.tables import column_schema

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Transform = Callable[["DataFrame"], "DataFrame"]


class RowTransfer:
    def __init__(self, step: Step, plan: Plan, transform: Transform | None, files: list[Any] | None) -> None:
        if files is not None and isinstance(plan.reader, DBReader):
            raise ValueError("files= is for a FileDFReader, and this is a DBReader.")
        self._step, self._plan, self._transform, self._files = step, plan, transform, files

    def run(self) -> Result:
        return self._step.run(self._plan.target, [self._plan.reader, self._plan.writer], self._work)

    def _work(self, ledger: kit.Ledger) -> Result:
        step, plan = self._step, self._plan
        partition = ", ".join(partition.key for partition in kit.partitions_of(step.context)) or None
        where = getattr(plan.reader, "where", None)
        owner = Owner(step.output, plan.target, partition, kit.code_version(str(where)) if where else None)
        own_partition = partition if plan.per_partition else None
        counts: list[int | None] = []
        writer = plan.writer
        with step.holding(plan.reader.hwm if plan.incremental else None, owner, own_partition) as start:
            for batch in self._batches():
                with self._jobs():
                    frame = self._read(start)
                counts.append(self._write(writer, frame))
                if plan.may_skip and not counts[0]:
                    return self._not_written(ledger)
                step.bad_data = plan.batched and not plan.incremental  # a part of a snapshot, until the loop ends
                step.may_repeat = plan.replaces
                if step.mark:
                    step.mark.advance(plan.strategy.hwm, owner)
                    step.may_repeat = True
                if plan.batched:
                    ledger.log.info(f"{step.output}: batch {batch} is written, up to {plan.strategy.hwm.value}")
                    writer = writer if plan.mode == "replace_overlapping_partitions" else plan.appending_writer()
        metadata = {
            "onetl/rows_written": None if None in counts else sum(filter(None, counts)),
            "onetl/target": plan.target,
            **step.mark_metadata(),
            "onetl/batches": len(counts) if plan.batched else None,
            "rivers/schema": column_schema(frame.schema),
        }
        return ledger.written(step.output, metadata)

    def _batches(self) -> Iterator[int]:
        """Always one at least: onETL would read nothing when `start` equals `stop`."""
        strategy, number = self._plan.strategy, 1
        if not self._plan.batched:
            yield number
            return
        windows = iter(strategy)
        more = self._has_next(windows)
        yield number
        # No `stop` after a read means that the source had no rows. onETL would ask it a hundred times.
        while more and strategy.stop is not None and self._has_next(windows):
            yield (number := number + 1)

    def _has_next(self, windows: Iterator[Any]) -> bool:
        with strategies.in_force(self._plan.strategy, None):
            return next(windows, None) is not None

    def _read(self, start: Any) -> "DataFrame":
        from pyspark.sql import DataFrame

        reader = self._plan.reader
        with strategies.in_force(self._plan.strategy, start):
            frame: DataFrame = reader.run() if self._files is None else reader.run(self._files)
        for limit in self._plan.limits:
            frame = limit.filter(frame)
        if self._transform:
            frame = self._transform(frame)
        if not isinstance(frame, DataFrame):
            raise TypeError(f"transform must return a DataFrame, not {type(frame).__name__}.")
        return frame

    def _write(self, writer: Any, frame: "DataFrame") -> int | None:
        reports_rows = isinstance(writer, FileDFWriter) or isinstance(writer.connection, JDBCConnection)
        counter = None if reports_rows else RowCounter(frame)
        with self._jobs() as jobs:
            before = self._step.bad_data, self._step.may_repeat
            # The worst case stands until Spark has said otherwise, which it cannot when its JVM is gone.
            self._step.bad_data, self._step.may_repeat = True, self._plan.replaces
            try:
                writer.run(counter.frame if counter else frame)
            except Exception:
                with contextlib.suppress(Exception):
                    if self._left_nothing(writer, jobs):
                        self._step.bad_data, self._step.may_repeat = before
                raise
        return counter.rows() if counter else jobs.rows_written()

    def _left_nothing(self, writer: Any, jobs: Jobs) -> bool:
        """Files appear when the whole job commits. Over JDBC each task commits by itself, even a cancelled one."""
        if self._plan.mode.startswith("replace_entire"):
            return False
        if isinstance(writer, FileDFWriter):
            return True
        self._step.check_deadline()
        in_transaction = getattr(writer.options, "isolation_level", None) != "NONE"
        return isinstance(writer.connection, JDBCConnection) and in_transaction and not jobs.ran_in_parallel()

    @contextlib.contextmanager
    def _jobs(self) -> Iterator[Jobs]:
        self._step.check_deadline()
        jobs = Jobs(self._plan.writer.connection.spark)
        try:
            with jobs.running(self._step.deadline):
                yield jobs
        except Exception:
            self._step.check_deadline()
            raise

    def _not_written(self, ledger: kit.Ledger) -> Result:
        why = f"no row went to {self._plan.target}: if_exists={self._plan.mode!r} leaves an existing target alone"
        metadata = {"onetl/rows_written": 0, **self._step.mark_metadata()}
        if self._step.context.is_multi_asset:
            return ledger.untouched(self._step.output, why, metadata)
        # rivers' workers crash on an Observation from a plain asset, and it has no other way to succeed.
        return ledger.written(self._step.output, metadata | {"reason": why})
