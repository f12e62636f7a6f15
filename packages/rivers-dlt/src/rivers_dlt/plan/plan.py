"""Which resources are read together, and which batches are loaded together."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

T = TypeVar("T")

Family = list[str]
Turn = list[Family]


def turns(families: Sequence[Family], sociable: Collection[str], agree: Callable[[str, str], bool]) -> list[Turn]:
    """Give each family a turn of its own, since a failure drops all that was read in its turn.

    Args:
        families: The families.
        sociable: Resources that gain from being read beside others, and can be read again. They share one turn.
        agree: Whether two resources stand at the same place in the ancestors that they share.
    """
    shared: Turn = []
    own: list[Turn] = []
    for family in families:
        parts: list[Family] = []
        for name in family:
            part = next((part for part in parts if all(agree(name, other) for other in part)), None)
            if part is None:
                parts.append(part := [])
            part.append(name)
        if len(parts) == 1 and all(name in sociable for name in family):
            shared.append(family)
        else:
            own += [[part] for part in parts]
    return [shared, *own] if shared else own


def split(groups: Sequence[list[T]], is_suspect: Callable[[T], bool]) -> list[list[T]]:
    """Two smaller packages for the groups of one that has failed. A group is at fault only once it fails alone."""
    sound = [group for group in groups if not any(map(is_suspect, group))]
    if not 0 < len(sound) < len(groups):
        sound = list(groups[: len(groups) // 2])
    return [[each for group in groups if (group in sound) is side for each in group] for side in (True, False)]
