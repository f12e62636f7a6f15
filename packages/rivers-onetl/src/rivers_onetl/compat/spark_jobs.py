"""Spark's own record of the jobs of one write, and stopping them."""

import contextlib
import math
import re
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import rivers_integration_kit as kit
from rivers_onetl.compat.versions import SPARK

_GROUP = "spark.jobGroup.id"
_GRACE = 5.0


class Jobs:
    """Every job that this thread starts inside `running`.

    Attributes:
        has_record: Whether `rows_written` and `ran_in_parallel` can be trusted.
    """

    def __init__(self, spark: Any) -> None:
        self._spark = spark.sparkContext
        self._group = f"rivers-{uuid.uuid4().hex}"
        self.has_record = SPARK.covers()

    @contextlib.contextmanager
    def running(self, limit: kit.TimeLimit) -> Iterator[None]:
        """The jobs are cancelled when the time is up, and when the block is interrupted."""
        outer = self._spark.getLocalProperty(_GROUP)
        self._spark.setLocalProperty(_GROUP, self._group)
        done = threading.Event()
        if limit.remaining < math.inf:
            threading.Thread(target=self._cancel_at, args=(limit, done), daemon=True).start()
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

    def stop(self, *, wait: bool) -> bool:
        """Cancel the jobs, which raises if the JVM has died. False if their tasks did not end in the `wait`.

        A task that has sent its last row to a database still commits.
        """
        self._spark.cancelJobGroup(self._group)
        if not wait:
            return True
        tracker, deadline = self._spark.statusTracker(), time.monotonic() + _GRACE
        while time.monotonic() < deadline:
            _drain(self._spark)
            stages = filter(None, map(tracker.getStageInfo, self._stage_ids()))
            if not any(stage.numActiveTasks for stage in stages):
                return True
            time.sleep(0.05)
        return False

    def rows_written(self) -> int:
        """As the tasks of a JDBC or file write count them when they commit. That costs nothing for each row."""
        return sum(stage.outputRecords() for stage in self._stages())

    def ran_in_parallel(self) -> bool:
        return any(stage.numTasks() > 1 for stage in self._stages())

    def _stage_ids(self) -> set[int]:
        tracker = self._spark.statusTracker()
        return {stage for job in tracker.getJobIdsForGroup(self._group) for stage in tracker.getJobInfo(job).stageIds}

    def _stages(self) -> Iterator[Any]:
        _drain(self._spark)
        store, gateway = self._spark._jsc.sc().statusStore(), self._spark._gateway
        no_quantiles = gateway.new_array(gateway.jvm.double, 0)
        for stage in self._stage_ids():
            attempts = store.stageData(stage, False, None, False, no_quantiles)
            yield from (attempts.apply(index) for index in range(attempts.size()))

    def _cancel_at(self, limit: kit.TimeLimit, done: threading.Event) -> None:
        # Again and again, because a cancellation does not reach jobs that start after it.
        while not done.wait(max(0.25, limit.remaining)):
            if not limit.remaining:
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
        _drain(self.frame.sparkSession.sparkContext)
        found: dict[str, Any] = {}

        def fetch() -> None:
            with contextlib.suppress(Exception):  # it ends so when Spark stops, or when the optimizer dropped the count
                found.update(self._observation.get)

        waiter = threading.Thread(target=fetch, daemon=True)
        waiter.start()
        waiter.join(3)
        return found.get("rows")


def failed_in_commit(error: BaseException) -> bool:
    """A commit whose answer was lost may have worked. So may a write that Python was interrupted in.

    In Spark 3, the error of the rollback that follows takes the place of the commit's.
    """
    frames = "".join(map(str, kit.causes(error)))
    return not isinstance(error, Exception) or bool(re.search(r"\.(commit|commitJob\w*|rollback)\(", frames))


def _drain(context: Any) -> None:
    """Spark's record of its jobs is filled from a queue of events."""
    if SPARK.covers():
        context._jsc.sc().listenerBus().waitUntilEmpty(600_000)
