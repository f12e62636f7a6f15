"""The deps that need a partition mapping. rivers reads a mapping only from a step's own deps, not from an output's."""

from collections.abc import Iterable, Mapping

import rivers as rs

_Windows = rs.PartitionsDefinition.TimeWindow


def mapped_deps(
    outputs: Iterable[rs.AssetDef], partitions: Mapping[str, object], given: Iterable[rs.DepDef]
) -> dict[str, list[rs.DepDef]]:
    """For each output, the deps to add to its step's `given` ones.

    Those are the deps that an `asset_def_fn` gave a mapping, and those whose keys are not the output's own.
    `partitions` has the definition of each asset that has some.
    """
    known = {dep.name for dep in given}

    def of(output: rs.AssetDef) -> Iterable[rs.DepDef]:
        for dep in output.deps:
            if dep.name in known:
                continue
            if dep.partition_mapping:
                yield dep
            elif mapping := _mapping(partitions.get(output.name or ""), partitions.get(dep.name)):
                yield rs.AssetDef.dep(dep.name, mapping)

    return {output.name or "": list(of(output)) for output in outputs}


def _mapping(own: object, read: object) -> rs.PartitionMapping | None:
    if read is None:
        return None
    if own is None:
        return rs.PartitionMapping.all_partitions()
    if not (isinstance(own, _Windows) and isinstance(read, _Windows)):
        return None
    # rivers has no mapping from a month to its days.
    is_alike = (own.cron_schedule, own.interval_seconds, own.fmt) == (
        read.cron_schedule,
        read.interval_seconds,
        read.fmt,
    )
    return None if is_alike else rs.PartitionMapping.all_partitions()
