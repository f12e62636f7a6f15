"""The deps that need a partition mapping. rivers reads a mapping only from a step's own deps, not from an output's."""

from collections.abc import Container, Iterable

import rivers as rs


def mapped_deps(
    outputs: Iterable[rs.AssetDef], partitioned: Container[str], given: Iterable[rs.DepDef]
) -> dict[str, list[rs.DepDef]]:
    """For each output, the deps to add to its step's `given` ones.

    Those are the deps that an `asset_def_fn` gave a mapping. An output without partitions reads all of any other's.
    """
    known = {dep.name for dep in given}

    def of(output: rs.AssetDef) -> list[rs.DepDef]:
        return [
            dep if dep.partition_mapping else rs.AssetDef.dep(dep.name, rs.PartitionMapping.all_partitions())
            for dep in output.deps
            if dep.name not in known
            and (dep.partition_mapping or (dep.name in partitioned and output.name not in partitioned))
        ]

    return {output.name or "": of(output) for output in outputs}
