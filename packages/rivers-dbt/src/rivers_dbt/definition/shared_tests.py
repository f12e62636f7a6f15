"""Decides which step runs the tests that do not belong to just one output."""

import functools
import graphlib
from collections.abc import Collection, Iterator

from rivers_dbt.definition.manifest import Entry, Manifest


def assign_checks(
    manifest: Manifest, outputs: Collection[str], selected: Collection[str]
) -> tuple[dict[str, list[Entry]], dict[str, list[str]]]:
    """For each output: the extra tests that it runs, and the tables that it must wait for because they read them."""
    checks: dict[str, list[Entry]] = {}
    waits: dict[str, list[str]] = {}
    for test, owner, tables in _duties(manifest):
        if owner in outputs and test.unique_id in selected:
            checks.setdefault(owner, []).append(test)
            waits.setdefault(owner, []).extend(tables)
    return checks, waits


@functools.lru_cache(maxsize=1)
def _duties(manifest: Manifest) -> list[tuple[Entry, str, list[str]]]:
    """Each such test, a table that runs it, and the tables for which that one would not otherwise wait.

    A test on a source or an ephemeral model runs before each table that reads it. A test on several tables runs with
    the one that it is declared on, unless another of them is built from that one and so comes later. This is decided
    for the whole project, so that two definitions agree on it and do not wait for each other.
    """
    on_one_table = {(key,) for key, entry in manifest.entries.items() if entry.is_table}
    tests = [each for each in manifest.entries.values() if each.is_test and tuple(each.parents) not in on_one_table]
    if not tests:
        return []
    duties, lineage, with_waits = [], _Order(manifest), _Order(manifest)
    for test in tests:
        read = [entry for entry in manifest.reads(test.unique_id) if entry.is_table]
        tables = [entry.unique_id for entry in read]
        if set(test.parents).isdisjoint(tables):
            owners = list(_readers(manifest, test.attached or next(iter(test.parents), "")))
        else:
            own = sorted((each.unique_id for each in read if not each.is_foreign), key=lambda key: key != test.attached)
            owners = [key for key in own if not any(with_waits.precedes(key, other) for other in tables)][:1]
        for owner in owners:
            earlier = [key for key in tables if key != owner and not with_waits.precedes(owner, key)]
            for key in earlier:
                with_waits.add(key, owner)
            duties.append((test, owner, [key for key in earlier if not lineage.precedes(key, owner)]))
    return duties


def premature_tests(manifest: Manifest, outputs: Collection[str]) -> list[Entry]:
    """The tests on these outputs that also read a table that another definition builds from them, and so later."""
    later = {key for key in manifest.descendants(outputs) if manifest.entries[key].is_table and key not in outputs}
    tests = {child.unique_id: child for key in outputs for child in manifest.children(key) if child.is_test}
    return [test for test in tests.values() if not later.isdisjoint(test.parents)]


def _readers(manifest: Manifest, unique_id: str) -> Iterator[str]:
    """The tables that read a node, directly or through ephemeral models."""
    seen, stack = set[str](), [unique_id]
    while stack:
        for child in manifest.children(stack.pop()):
            if child.unique_id not in seen:
                seen.add(child.unique_id)
                if child.is_table:
                    yield child.unique_id
                else:
                    stack.append(child.unique_id)


class _Order:
    """Which nodes come before which. Each node's ancestors are the bits of a number, so a question needs no search."""

    def __init__(self, manifest: Manifest) -> None:
        nodes = {key: entry for key, entry in manifest.entries.items() if not entry.is_test}
        self._places = {key: place for place, key in enumerate(nodes)}
        self._ancestors = dict.fromkeys(nodes, 0)
        self._next: dict[str, list[str]] = {key: [] for key in nodes}
        parents = {key: [parent for parent in entry.parents if parent in nodes] for key, entry in nodes.items()}
        for key in graphlib.TopologicalSorter(parents).static_order():
            for parent in parents[key]:
                self.add(parent, key)

    def precedes(self, earlier: str, later: str) -> bool:
        return bool(self._ancestors[later] >> self._places[earlier] & 1)

    def add(self, earlier: str, later: str) -> None:
        self._next[earlier].append(later)
        gained, stack = self._ancestors[earlier] | 1 << self._places[earlier], [later]
        while stack:
            if gained & ~self._ancestors[key := stack.pop()]:
                self._ancestors[key] |= gained
                stack += self._next[key]
