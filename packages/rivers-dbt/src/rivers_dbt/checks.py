"""Decides which step runs the tests that do not belong to just one output."""

from collections.abc import Collection, Iterator

from rivers_dbt.manifest import Entry, Manifest


def assign_checks(
    manifest: Manifest, outputs: Collection[str], selected: Collection[str]
) -> tuple[dict[str, list[Entry]], dict[str, list[str]]]:
    """For each output: the extra tests that it runs, and the tables that it must wait for because they read them.

    A test on a source or an ephemeral model runs before each output that reads it. A test on several tables runs with
    the one that it is declared on, unless another of them is built from that one and so comes later.
    """
    checks: dict[str, list[Entry]] = {}
    waits: dict[str, list[str]] = {}

    def upstream(unique_id: str, goal: str) -> bool:
        seen, stack = set[str](), [unique_id]
        while stack and goal not in stack:
            above = {each for key in stack for each in (*_parents(manifest, key), *waits.get(key, ()))}
            stack = list(above - seen)
            seen |= above
        return bool(stack)

    def may_follow(unique_id: str, other: str) -> bool:
        # The first search nearly always ends at once, and spares the second, which would cross the whole graph.
        return upstream(unique_id, other) or not upstream(other, unique_id)

    for test in (entry for key, entry in manifest.entries.items() if entry.is_test and key in selected):
        tables = [entry.unique_id for entry in manifest.reads(test.unique_id) if entry.is_table]
        candidates = sorted((key for key in tables if key in outputs), key=lambda key: key != test.attached)
        if set(test.parents).isdisjoint(tables):
            owners = list(_readers(manifest, test.attached or next(iter(test.parents), ""), outputs))
        elif len(test.parents) > 1:
            owners = [key for key in candidates if all(may_follow(key, other) for other in tables)][:1]
        else:
            continue
        for owner in owners:
            checks.setdefault(owner, []).append(test)
            unordered = [key for key in tables if not upstream(owner, key) and not upstream(key, owner)]
            waits.setdefault(owner, []).extend(unordered)
    return checks, waits


def premature_tests(manifest: Manifest, outputs: Collection[str]) -> list[Entry]:
    """The tests on these outputs that also read a table that another definition builds from them, and so later."""
    later = {key for key in manifest.descendants(outputs) if manifest.entries[key].is_table and key not in outputs}
    tests = {child.unique_id: child for key in outputs for child in manifest.children(key) if child.is_test}
    return [test for test in tests.values() if not later.isdisjoint(test.parents)]


def _parents(manifest: Manifest, unique_id: str) -> list[str]:
    return manifest.entries[unique_id].parents if unique_id in manifest.entries else []


def _readers(manifest: Manifest, unique_id: str, outputs: Collection[str]) -> Iterator[str]:
    for child in manifest.children(unique_id):
        if child.unique_id in outputs:
            yield child.unique_id
        elif not child.is_table:
            yield from _readers(manifest, child.unique_id, outputs)
