"""Finds a record's cursor, and orders cursors however they are spelled."""

import contextlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

Rank = int | float | str

DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def cursor_of(row: Any, path: Sequence[str]) -> Any:
    for name in path:
        row = row.get(name) if isinstance(row, dict) else None
    return row


def rank(cursor: Any) -> Rank:
    """A value that sorts as the cursor does: times by their instant, digits by their number, and null first."""
    if cursor is None:
        return float("-inf")
    text = str(cursor)
    if DATE.match(text):
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
    if isinstance(cursor, float) or _NUMBER.fullmatch(text):
        return int(text) if text.isdecimal() and len(text) < 20 and int(text) < 2**63 else float(text)
    return text
