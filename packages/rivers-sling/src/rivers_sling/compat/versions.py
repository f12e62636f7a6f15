"""The versions of Sling that the tests run.

No speed-up hangs on the version, since each uses only Sling's command line. What a promise rests on is checked in every
run: a stream's log must say what it wrote, its staged rows must be where we look, and its columns must be listed.
"""

import re
from collections.abc import Callable

import rivers_integration_kit as kit

SLING = kit.TestedVersions("Sling", ("1.4.11",))


def reads_every_file(version: Callable[[], str], target: str, column_type: str) -> bool:
    """Before 1.5.10, Sling cannot parse the time of its last load when that comes back in quotes."""
    is_quoted = target == "sqlite" or not re.search("int|dec|num", column_type)
    return is_quoted and _parts(version()) < [1, 5, 10]


def merges_by_spec(version: Callable[[], str]) -> bool:
    """From 1.4.24, the primary key in an API's spec makes a stream incremental that has no mode."""
    return _parts(version()) >= [1, 4, 24]


def _parts(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]
