"""The versions that the plugin was tested on."""

import functools
import importlib.metadata
import os
import re

# The releases of dbt-core that the plugin's tests have passed on. With any other, each run still proves that dbt
# reports what the promises rest on.
RELEASES = ("1.9", "1.10", "1.11", "1.12", "2.0")

# Where the patches apply: ranges of versions, each with a first and a last one that `test_dbt_differential.py` has
# passed on.
PATCHED = {
    "dbt-core": [("1.9.0", "1.9.11"), ("1.10.15", "1.10.23"), ("1.11.1", "1.11.17"), ("1.12.0", "1.12.8")],
    "dbt-common": [("1.27.1", "1.39.0")],
    "mashumaro": [("3.14", "3.17")],
}
# The releases of v2 that `test_dbt_v2_levels.py` has passed on: they wait for their state before they connect. These
# are names in package metadata. A wrapper script gives none, and could not pass a named pipe into a container.
STANDS_BY = {("dbt-core", "2.0.0a4")}
_OFF = ("0", "false", "no", "off")


def can_stand_by(name: str, version: str) -> bool:
    return (name, version) in STANDS_BY and hasattr(os, "mkfifo") and not _turned_off()


def _turned_off() -> bool:
    return os.environ.get("RIVERS_DBT_PATCHES", "").lower() in _OFF


@functools.cache
def patches_apply() -> bool:
    if _turned_off():
        return False
    return all(
        any(_release(first) <= _release(importlib.metadata.version(name)) <= _release(last) for first, last in ranges)
        for name, ranges in PATCHED.items()
    )


def _release(version: str) -> list[int]:
    """Empty for a pre-release or a local build."""
    return [int(part) for part in version.split(".")] if re.fullmatch(r"\d+(\.\d+)*", version) else []
