"""Which resources go into one load package."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

Batch = list[str]


def families(selected: Sequence[str], ties: Mapping[str, Iterable[object]]) -> list[Batch]:
    """Group the resources that share a tie, such as an ancestor or a table. A family succeeds or fails as one."""
    groups: list[tuple[set[object], Batch]] = []
    for name in selected:
        own, members = set(ties[name]), [name]
        for group in [group for group in groups if not group[0].isdisjoint(own)]:
            groups.remove(group)
            own, members = own | group[0], group[1] + members
        groups.append((own, members))
    return [members for _, members in groups]


def batches(groups: Sequence[Batch], alone: Collection[str], agree: Callable[[str, str], bool]) -> list[list[Batch]]:
    """Pack the families into as few packages as is safe, since each costs a round of bookkeeping.

    Args:
        groups: The families.
        alone: Resources whose family needs a package of its own.
        agree: Whether two resources stand at the same place in the ancestors that they share.
    """
    together: list[Batch] = []
    apart: list[list[Batch]] = []
    for family in groups:
        parts: list[Batch] = []
        for name in family:
            part = next((part for part in parts if all(agree(name, other) for other in part)), None)
            if part is None:
                parts.append(part := [])
            part.append(name)
        if not any(name in alone for name in family):
            together.append(parts.pop(0))
        apart += [[part] for part in parts]
    return [together, *apart] if together else apart
