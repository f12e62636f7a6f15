"""Spark's own record of the jobs of one write, and stopping them."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

_GROUP = "spark.jobGroup.id"


class Jobs:
    """Every job that this thread starts inside `running`."""

    def __init__(self, spark: Any) -> None:
        self._spark = spark.sparkContext
        self._group = f"rivers-{uuid.uuid4().hex}"

    @contextlib.contextmanager
    def running(self, deadline: float | None) -> Iterator[None]:
        """The jobs are cancelled at the deadline, and when the block is interrupted."""
        outer = self._spark.getLocalProperty(_GROUP)
        self._spark.setLocalProperty(_GROUP, self._group)
        done = threading.Event()
        if deadline:
            threading.Thread(target=self._cancel_at, args=(deadline, done), daemon=True).start()
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):  # the JVM may be what failed
                self._spark.cancelJobGroup(self._group)
            raise
        finally:
            done.set()
            with contextlib.suppress(Exception):
                self._spark.setLocalProperty(_GROUP, outer)

    def rows_written(self) -> int:
        """As the tasks of a JDBC or file write count them when they commit. That costs nothing for each row."""
        return sum(stage.outputRecords() for stage in self._stages())

    def ran_in_parallel(self) -> bool:
        return any(stage.numTasks() > 1 for stage in self._stages())

    def _stages(self) -> Iterator[Any]:
        scala = self._spark._jsc.sc()
        scala.listenerBus().waitUntilEmpty(600_000)  # the record is filled from a queue of events
        tracker, gateway = self._spark.statusTracker(), self._spark._gateway
        jobs = [tracker.getJobInfo(job) for job in tracker.getJobIdsForGroup(self._group)]
        no_quantiles = gateway.new_array(gateway.jvm.double, 0)
        for stage in {stage for job in jobs for stage in job.stageIds}:
            attempts = scala.statusStore().stageData(stage, False, None, False, no_quantiles)
            yield from (attempts.apply(index) for index in range(attempts.size()))

    def _cancel_at(self, deadline: float, done: threading.Event) -> None:
        # Again and again, because a cancellation does not reach jobs that start after it.
        while not done.wait(max(0.25, deadline - time.monotonic())):
            self._spark.cancelJobGroup(self._group)


class RowCounter:
    """Counts the rows that pass through a frame, for writers whose tasks report none."""

    def __init__(self, frame: Any) -> None:
        from pyspark.sql import Observation
        from pyspark.sql.functions import count, lit

        self._observation = Observation()
        self.frame = frame.observe(self._observation, count(lit(1)).alias("rows"))

    def rows(self) -> int | None:
        """None when Spark never ran the frame. `Observation.get` would then wait for ever."""
        self.frame.sparkSession.sparkContext._jsc.sc().listenerBus().waitUntilEmpty(600_000)
        found: dict[str, Any] = {}

        def fetch() -> None:
            with contextlib.suppress(Exception):  # it ends so when Spark stops, or when the optimizer dropped the count
                found.update(self._observation.get)

        waiter = threading.Thread(target=fetch, daemon=True)
        waiter.start()
        waiter.join(3)
        return found.get("rows")
