"""Decides which stream owns a table that several streams match."""

import bisect
import collections
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from rivers_sling.definition.tables import comparable

_PER_STREAM = re.compile(r"\{stream[_.](table(_lower|_upper)?|name|file_path|file_name)\}")


def expands(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether Sling turns this stream into one for each match. Otherwise it loads all matches as one."""
    return _is_pattern(name) and not settings.get("single") and bool(_PER_STREAM.search(str(settings.get("object"))))


def narrowest_first(patterns: Iterable[str]) -> list[str]:
    """The order in which wildcards claim tables: the file's, except that `shop.a*` goes before `shop.*`."""
    ordered: list[str] = []
    for pattern in patterns:
        ordered.insert(next((i for i, other in enumerate(ordered) if covers(other, pattern)), len(ordered)), pattern)
    return ordered


def left_out(names: Iterable[str]) -> dict[str, list[str]]:
    """For each wildcard, the other streams that may take tables from it."""
    names = list(names)
    in_order = sorted(map(comparable, names))
    earlier: dict[str, list[str]] = collections.defaultdict(list)
    found = {}
    for name in filter(_is_pattern, names):
        pattern = comparable(name)
        start = re.split(r"[*?]", pattern)[0]
        nearby = in_order[bisect.bisect_left(in_order, start) : bisect.bisect_left(in_order, start + "\U0010ffff")]
        rivals = [other for other in nearby if _is_pattern(other) or covers(pattern, other)]
        rivals += [other for length in range(len(start)) for other in earlier.get(start[:length], ())]
        found[name] = sorted(other for other in rivals if not covers(other, pattern))
        earlier[start].append(pattern)
    return found


def _is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def covers(pattern: str, other: str) -> bool:
    # A `?` in the pattern must not take the other's `*` for one character.
    return fnmatchcase(comparable(other), comparable(pattern).replace("[", "[[]").replace("?", "[!*]"))
