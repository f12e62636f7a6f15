"""Runs a transfer of rows: read, transform, write, and only then move the mark."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from onetl.connection import Clickhouse, Hive
from onetl.connection.db_connection.jdbc_connection import JDBCConnection
from onetl.file import FileDFWriter

import rivers_integration_kit as kit
from rivers_onetl.compat import strategies, writers
from rivers_onetl.compat.spark_jobs import Jobs, RowCounter, failed_in_commit
from rivers_onetl.plan.plan import Plan
from rivers_onetl.results import metadata
from rivers_onetl.run import destination, mark_checks, session
from rivers_onetl.run.appends import Append
from rivers_onetl.run.late_rows import LateRows, is_watched
from rivers_onetl.run.run import Run
from rivers_onetl.state.marks import Owner

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Transform = Callable[["DataFrame"], "DataFrame"]


class RowTransfer:
    def __init__(self, run: Run, plan: Plan, transform: Transform | None) -> None:
        self._run, self._plan, self._transform = run, plan, transform

    def run(self) -> kit.Result:
        plan = self._plan
        self._run.can_resume = plan.has_position
        self._run.is_repeatable = plan.has_position or plan.replaces
        return self._run.run(plan.target, plan.address, [plan.reader, plan.writer], self._work)

    def _work(self, ledger: kit.Ledger) -> kit.Result:
        run, plan = self._run, self._plan
        writers.install(plan.writer.connection.spark)
        owner = self._owner()
        counts: list[int | None] = []
        caught_up: int | None = 0
        writer = plan.writer
        with session.ending_with_this_process(), self._turn(owner) as (start, append):
            late = LateRows(plan, run.mark, owner) if run.mark and is_watched(plan) else None
            for number in self._batches():
                with self._jobs():
                    source = self._read(start, late, first=number == 1)
                    # The write counts the source's rows for nothing, if it gets them all. Else count before any read.
                    may_drop_rows = self._transform or plan.filters or (append and append.has_doubts)
                    source_rows = late.count_batch() if late and may_drop_rows else None
                    batch = frame = self._transformed(source)
                    if plan.mode == "replace_overlapping_partitions" and plan.partitions:
                        self._check_overlap(batch)
                    if append:
                        batch = append.prepare(source, batch)
                    if number == 1 and not (plan.may_skip and destination.exists(plan, batch)):
                        run.writing(ledger, plan.target)
                if late and number == 1:
                    caught_up = self._catch_up(late)
                before = run.progress
                counts.append(self._write(writer, batch))
                if plan.may_skip and not counts[0]:
                    run.progress = before
                    why = f"if_exists={plan.mode!r} leaves an existing target alone, or there were no rows"
                    return run.not_written(ledger, f"Nothing was written to {plan.target}: {why}")
                changed = before.changed or plan.replaces_all or counts[-1] != 0
                # A part of a snapshot is bad data until the loop ends.
                run.progress = run.progress.but(changed=changed, bad_data=plan.batched and not plan.incremental)
                if run.mark:
                    window = late.after_batch(counts[-1] if source_rows is None else source_rows) if late else None
                    run.mark.advance(plan.strategy.hwm, owner, window)
                    run.progress = run.progress.but(unmarked=False)
                    if append:
                        append.batch_is_marked()
                if plan.batched:
                    ledger.log.info(f"{run.output}: batch {number} is written, up to {plan.strategy.hwm.value}")
                    writer = writer if plan.mode == "replace_overlapping_partitions" else plan.appending_writer()
        rows = None if None in (*counts, caught_up) else sum(filter(None, (*counts, caught_up)))
        facts = metadata.of_rows(rows, len(counts) if plan.batched else None, late.found if late else None)
        return run.written(ledger, plan.target, facts, rows, metadata.columns_of(frame.schema))

    def _catch_up(self, late: LateRows) -> int | None:
        """It needs no note: until the mark has the new number, each run looks for the missing rows again."""
        run, before = self._run, self._run.progress
        rows: int | None = 0
        if late.found:
            run.context.log.warning(f"{run.output}: {late.found:,} rows came at or below the mark after it was saved.")
            with self._jobs():
                source = self._filtered(late.read_again())
                batch = self._transformed(source)
                batch = late.missing(source, batch) if self._plan.appends else batch
            rows = self._write(self._plan.writer, batch)
            run.progress = before.but(changed=rows != 0)
        late.caught_up()
        return rows

    def _check_overlap(self, batch: "DataFrame") -> None:
        """Another asset may write other folders for the same day, so the journal says which are this one's."""
        run, plan, journal = self._run, self._plan, kit.Journal(self._run.context)
        # With an hwm, a batch is only a part of the partition.
        entries = [] if plan.reader_has_hwm else [f"onetl/folders/{partition.key}" for partition in plan.partitions]
        earlier = {folder for entry in entries for folder in journal.read(run.output, entry) or ()}
        folders = destination.check_overlap(plan, batch, earlier)
        for entry in entries:
            journal.write(run.output, entry, folders)

    def _owner(self) -> Owner:
        plan = self._plan
        partition = ", ".join(partition.key for partition in plan.partitions) or None
        where = getattr(plan.reader, "where", None)
        condition = kit.code_version(str(where)) if where else None
        source = plan.reader.connection.instance_url if plan.incremental else None
        return Owner(self._run.output, plan.target, partition, condition, source)

    @contextlib.contextmanager
    def _turn(self, owner: Owner) -> Iterator[tuple[Any, Append | None]]:
        """Wait for the runs on other machines. Gives where the mark stands, and the append if this is one."""
        run, plan = self._run, self._plan
        hwm = plan.reader.hwm if plan.incremental else None
        name = run.mark_name(hwm, owner.partition if plan.limits else None)
        with contextlib.ExitStack() as held:
            append = Append(run, plan, run.store(), name) if plan.appends else None
            if append:
                append.restore()
            start = held.enter_context(run.holding(name, hwm, owner))
            if append:
                held.enter_context(append.noted())
                # The first of two such jobs to commit would delete the files that the other has staged.
                if isinstance(plan.writer, FileDFWriter) or isinstance(plan.writer.connection, Hive):
                    held.enter_context(run.store().claim("target", str(plan.address), run.context.log))
            yield start, append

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

    def _read(self, start: Any, late: LateRows | None, *, first: bool) -> "DataFrame":
        plan = self._plan
        # Beside onETL's own query for the mark's range, since each may scan the source.
        with ThreadPoolExecutor(2) as beside:
            checks: list[Callable[[], None]] = [late.recount] if late else []
            checks += [functools.partial(mark_checks.check_nulls, plan)] if plan.null_filter else []
            running = [beside.submit(self._beside, check) for check in checks if first]
            with strategies.in_force(plan.strategy, start):
                frame: DataFrame = plan.reader.run() if plan.files is None else plan.reader.run(plan.files)
        for check in running:
            check.result()
        mark_checks.check_time(plan)
        return self._filtered(frame)

    def _filtered(self, frame: "DataFrame") -> "DataFrame":
        for limit in self._plan.filters:
            frame = frame.where(limit.condition())
        return frame

    def _beside(self, check: Callable[[], None]) -> None:
        with self._jobs():
            check()

    def _transformed(self, source: "DataFrame") -> "DataFrame":
        from pyspark.sql import DataFrame

        frame = self._transform(source) if self._transform else source
        if not isinstance(frame, DataFrame):
            raise TypeError(f"transform must return a DataFrame, not {type(frame).__name__}.")
        return frame

    def _write(self, writer: Any, frame: "DataFrame") -> int | None:
        run, before = self._run, self._run.progress
        with self._jobs() as jobs:
            reports_rows = isinstance(writer, FileDFWriter) or isinstance(writer.connection, JDBCConnection)
            counter = None if reports_rows and jobs.has_record else RowCounter(frame)
            # The worst case stands until Spark has said otherwise, which it cannot when its JVM is gone.
            run.progress = before.but(changed=True, bad_data=True, unmarked=not self._plan.replaces)
            try:
                writer.run(counter.frame if counter else frame)
            except BaseException as error:
                with contextlib.suppress(Exception):
                    if not jobs.stop(wait=not isinstance(writer, FileDFWriter)):
                        run.progress = run.progress.but(still_writing=True)
                    elif self._left_nothing(writer, jobs, error):
                        run.progress = before
                raise
        return counter.rows() if counter else jobs.rows_written()

    def _left_nothing(self, writer: Any, jobs: Jobs, error: BaseException) -> bool:
        """Files appear when the whole job commits. Over JDBC each task commits by itself, even a cancelled one."""
        if self._plan.replaces_all or not jobs.has_record or failed_in_commit(error):
            return False
        if isinstance(writer, FileDFWriter):
            return True
        self._run.limit.check()
        is_jdbc = isinstance(writer.connection, JDBCConnection) and not isinstance(writer.connection, Clickhouse)
        in_transaction = is_jdbc and getattr(writer.options, "isolation_level", None) != "NONE"
        # A new table stays, and `ignore` would take it for a loaded one.
        return in_transaction and not (self._plan.may_skip or jobs.ran_in_parallel() or jobs.rows_written())

    @contextlib.contextmanager
    def _jobs(self) -> Iterator[Jobs]:
        limit = self._run.limit
        limit.check()
        jobs = Jobs(self._plan.writer.connection.spark)
        try:
            with jobs.running(limit):
                yield jobs
        except Exception:
            limit.check()
            raise
