"""Runs a transfer of rows: read, transform, write, and only then move the mark."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

from onetl.connection.db_connection.jdbc_connection import JDBCConnection
from onetl.file import FileDFWriter

import rivers_integration_kit as kit
from rivers_onetl.compat import strategies, writers
from rivers_onetl.compat.spark_jobs import Jobs, RowCounter
from rivers_onetl.definition.tables import column_schema
from rivers_onetl.errors import OnetlError
from rivers_onetl.plan.plan import Plan
from rivers_onetl.run.run import Result, Run
from rivers_onetl.state.marks import Owner

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Transform = Callable[["DataFrame"], "DataFrame"]

writers.install()


class RowTransfer:
    def __init__(self, step: Run, plan: Plan, transform: Transform | None) -> None:
        self._step, self._plan, self._transform = step, plan, transform

    def run(self) -> Result:
        return self._step.run(self._plan.target, [self._plan.reader, self._plan.writer], self._work)

    def _work(self, ledger: kit.Ledger) -> Result:
        step, plan = self._step, self._plan
        partition = ", ".join(partition.key for partition in kit.partitions_of(step.context)) or None
        where = getattr(plan.reader, "where", None)
        condition = kit.code_version(str(where)) if where else None
        source = plan.reader.connection.instance_url if plan.incremental else None
        owner = Owner(step.output, plan.target, partition, condition, source)
        own_partition = partition if plan.per_partition else None
        counts: list[int | None] = []
        writer = plan.writer
        with (
            step.holding(plan.reader.hwm if plan.incremental else None, owner, own_partition) as start,
            step.appending(plan.target) if plan.mode == "append" else contextlib.nullcontext(),
        ):
            for batch in self._batches():
                with self._jobs():
                    frame = self._read(start)
                counts.append(self._write(writer, frame))
                if plan.may_skip and not counts[0]:
                    why = f"if_exists={plan.mode!r} leaves an existing target alone, or there were no rows"
                    return step.not_written(ledger, f"Nothing was written to {plan.target}: {why}")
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

        reader, files = self._plan.reader, self._plan.files
        with strategies.in_force(self._plan.strategy, start):
            frame: DataFrame = reader.run() if files is None else reader.run(files)
        if isinstance(getattr(getattr(self._plan.strategy, "hwm", None), "value", None), datetime):
            _check_time_zone(reader.connection)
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


def _check_time_zone(connection: Any) -> None:
    """onETL gets a timestamp in Python's time zone, and puts it into a query that is read in Spark's."""
    java = connection.spark._jvm.java
    if isinstance(connection, JDBCConnection):
        setting, zone = "the JVM's user.timezone", java.util.TimeZone.getDefault()
    else:
        setting = "spark.sql.session.timeZone"
        named = java.time.ZoneId.of(connection.spark.conf.get(setting), java.time.ZoneId.SHORT_IDS)
        zone = java.util.TimeZone.getTimeZone(named)
    seasons = (int(time.time()) + days * 86_400 for days in (0, 182))
    if any(zone.getOffset(moment * 1000) != time.localtime(moment).tm_gmtoff * 1000 for moment in seasons):
        raise OnetlError(
            f"A mark on a timestamp would skip or repeat rows, because {setting} is {zone.getID()} and this "
            f"process's time zone is {time.tzname[0]}. Give them the same, such as with TZ={zone.getID()}."
        )
