"""A run's partition as a key and a half-open window."""

import itertools
from dataclasses import dataclass
from datetime import datetime

import rivers as rs

from rivers_integration_kit.host import Context


@dataclass(frozen=True)
class Partition:
    """What a run must touch.

    Attributes:
        key: The key as rivers shows it. For several windows in one run, `first..last`.
        start: The first instant inside the window, naive as rivers gives it. None when the partition is not of time.
        end: The first instant after the window.
    """

    key: str
    start: datetime | None = None
    end: datetime | None = None


def partitions_of(context: Context | None) -> list[Partition]:
    """The run's partitions in order: none, one, or several in a single-run backfill."""
    if context is None or context.partition is None:
        return []
    definition = context.partition.definition
    found = [Partition(str(key), *_window(key, definition)) for key in context.partition.keys]
    return sorted(found, key=lambda partition: (partition.start or datetime.min, partition.key))


def partition_of(context: Context | None) -> Partition | None:
    """The run's partition. Adjacent windows of a single-run backfill become one.

    Raises:
        ValueError: The run has several partitions that are not one unbroken window of time.
    """
    partitions = partitions_of(context)
    if len(partitions) < 2:
        return next(iter(partitions), None)
    assert context and context.partition
    of_time = isinstance(context.partition.definition, rs.PartitionsDefinition.TimeWindow)
    if not of_time or any(earlier.end != later.start for earlier, later in itertools.pairwise(partitions)):
        raise ValueError(
            f"The {len(partitions)} partitions of this run are not one unbroken window of time. "
            "Backfill them with rs.BackfillStrategy.multi_run()."
        )
    first, last = partitions[0], partitions[-1]
    return Partition(f"{first.key}..{last.key}", first.start, last.end)


def _window(key: rs.PartitionKey, definition: rs.PartitionsDefinition) -> tuple[datetime | None, datetime | None]:
    if isinstance(key, rs.PartitionKey.Multi) and isinstance(definition, rs.PartitionsDefinition.Multi):
        windows = [_window(rs.PartitionKey.single(key.keys[name]), inner) for name, inner in definition.dimensions]
        timed = [window for window in windows if window[0]]
        return timed[0] if len(timed) == 1 else (None, None)
    return rs.PartitionContext([key], definition).time_window() or (None, None)
