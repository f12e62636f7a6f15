"""What a reading did to a source's state, kept apart so that it is applied only together with the rows."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NotRequired, TypedDict

from rivers_dlt.plan.cursors import State, note, notes_in

_ABSENT = object()


class Change(TypedDict):
    """One value. `before` is absent when it is new, and `after` when it was removed."""

    path: list[str]
    before: NotRequired[Any]
    after: NotRequired[Any]


def copy_of(value: Any) -> Any:
    """`deepcopy`, but quicker on a state's plain parts. The whole state is copied for each family."""
    if type(value) is dict:
        return {key: copy_of(item) for key, item in value.items()}
    if type(value) is list:
        return [copy_of(item) for item in value]
    return value if value is None or type(value) in (str, int, float, bool) else copy.deepcopy(value)


def between(before: State, after: State) -> list[Change]:
    return [change for change in _between(before, after, []) if change["path"] != ["rivers", "version"]]


def _between(before: State, after: State, path: list[str]) -> Iterator[Change]:
    for key in dict.fromkeys([*before, *after]):
        old, new = before.get(key, {}), after.get(key, {})
        if (key in before) == (key in after) and old == new:
            continue
        # An empty dict is a value too, unless it only holds the states of resources.
        are_dicts = isinstance(old, dict) and isinstance(new, dict)
        if are_dicts and (old or new or _is_frame([*path, key])) and not _is_place([*path, key]):
            yield from _between(old, new, [*path, key])
            continue
        change = Change(path=[*path, key])
        if key in before:
            change["before"] = old
        if key in after:
            change["after"] = copy.deepcopy(new)
        yield change


def _is_frame(path: list[str]) -> bool:
    return path[0] == "resources" and len(path) <= 2


def _is_place(path: list[str]) -> bool:
    """A reader's own place is one value: an empty one is the source's start, and an absent one is the owner's."""
    return path[:2] == ["rivers", "cursors"] and len(path) == 4


def conflicts(state: State, changes: Sequence[Change]) -> list[Change]:
    """Those that began from another value than the state has now."""
    return [change for change in changes if _find(state, change["path"]) != change.get("before", _ABSENT)]


def apply(state: State, changes: Sequence[Change]) -> None:
    for change in changes:
        *parents, key = change["path"]
        holder = state
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder.pop(key, None)
        if "after" in change:
            holder[key] = copy.deepcopy(change["after"])
    note(state, "cursors", {name: places for name, places in notes_in(state).get("cursors", {}).items() if places})


def resource_of(change: Change) -> str | None:
    """The resource whose state it is. None when it is the whole source's."""
    match change["path"]:
        case ["resources", name, *_] | ["rivers", "cursors", name, *_]:
            return name
    return None


def _find(state: Any, path: Sequence[str]) -> Any:
    for key in path:
        state = state.get(key, _ABSENT) if isinstance(state, dict) else _ABSENT
    return state
