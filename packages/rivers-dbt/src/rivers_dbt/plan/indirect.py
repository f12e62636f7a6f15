"""The tests that dbt v1 adds to a selection by itself, and v2 does not."""

from collections.abc import Iterable, Mapping

from rivers_dbt.definition.manifest import Entry
from rivers_dbt.definition.step import Definition, Output


def tests_across(outputs: Iterable[Output], definition: Definition, nodes: Mapping[str, Entry]) -> list[str]:
    """The definition's tests that read one of these outputs, and else only sources, the others and their ancestors.

    v2 looks for tests under each selector by itself, and so misses one that reads the tables of two.
    """
    chosen = {output.unique_id for output in outputs}
    buildable, stack = set(chosen), list(chosen)
    while stack:
        parents = set(nodes[key].parents) - buildable if (key := stack.pop()) in nodes else set()
        buildable |= parents
        stack += parents
    checks = {key: test for output in definition.outputs.values() for key, test in output.checks.items()}
    read = {
        key: {each for each in nodes[key].parents if not each.startswith("source.")} for key in checks.keys() & nodes
    }
    return [checks[key] for key in sorted(read) if read[key] <= buildable and read[key] & chosen]
