"""A run's partition as a key and a half-open window."""

import itertools
import re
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


def names_partition(key: str, *names: str | None) -> bool:
    """Whether a target is one partition's own, so that its run may replace all of it.

    The key must stand in the target's names, such as its schema and table, or its path, as words of its own.
    `t_20240301` and `year=2024/month=03/day=01` name the day `2024-03-01`, but `/data/v1/sales` does not name `1`.
    Of a key with several dimensions, each must stand there.
    """
    dimensions = re.findall(r"(?:^|\|)[^=|]+=([^|]*)", key) if "|" in key else []
    return all(any(_is_in(value.lower(), name.lower()) for name in names if name) for value in dimensions or [key])


def _is_in(key: str, name: str) -> bool:
    # Several parts in a row are no accident, so they may touch letters, as in `d20240301`.
    word = r"\d+|[^\W\d_]+" if re.search(r"[^\W_][\W_]+[^\W_]", key) else r"[^\W_]+"
    parts, words = re.findall(word, key), re.findall(word, name)
    ahead = iter(words)
    return bool(parts) and ("".join(parts) in words or all(part in ahead for part in parts))


def _window(key: rs.PartitionKey, definition: rs.PartitionsDefinition) -> tuple[datetime | None, datetime | None]:
    if isinstance(key, rs.PartitionKey.Multi) and isinstance(definition, rs.PartitionsDefinition.Multi):
        windows = [_window(rs.PartitionKey.single(key.keys[name]), inner) for name, inner in definition.dimensions]
        timed = [window for window in windows if window[0]]
        return timed[0] if len(timed) == 1 else (None, None)
    return rs.PartitionContext([key], definition).time_window() or (None, None)
