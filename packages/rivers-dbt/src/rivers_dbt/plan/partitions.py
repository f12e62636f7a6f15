"""How a partition reaches dbt."""

from datetime import UTC, datetime

import rivers_integration_kit as kit
from rivers_dbt.plan.args import Args


def in_partition(args: Args, partition: kit.Partition | None) -> Args:
    """Tell dbt the run's partition. It travels in the environment, since a change of `--vars` means a full parse."""
    if partition is None:
        return args
    env = {**args.env, "RIVERS_PARTITION_KEY": partition.key}
    if not (partition.start and partition.end):
        return Args(args.words, env)
    start, end = _utc(partition.start), _utc(partition.end)
    args = Args(args.words, env | {"RIVERS_PARTITION_START": start, "RIVERS_PARTITION_END": end})
    if args.command not in ("build", "run") or args.has("--sample"):
        return args
    return args.default("--event-time-start", start).default("--event-time-end", end)


def _utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC) if moment.tzinfo else moment:%Y-%m-%d %H:%M:%S}"
