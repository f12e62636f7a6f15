"""The tested versions."""

import dlt

import rivers_integration_kit as kit

TESTED = kit.TestedVersions("dlt", ("1.31", "1.34"))


def is_tested() -> bool:
    """Speed-ups are on only then. What a promise rests on proves itself on every version."""
    return TESTED.covers(dlt.__version__)


def lapsed(promise: str) -> kit.ToolError:
    return TESTED.lapsed(promise, dlt.__version__)
