"""Decides which record of a key wins in a merged stream: the highest cursor, and of equal ones the last."""

import contextlib
import hashlib
import json
import re
import sqlite3
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from rivers_airbyte.connectors.config import Json
from rivers_airbyte.connectors.streams import Chosen

# dlt keeps the record with the highest of these.
POSITION = "_airbyte_position"
# Stands for a key whose fields may be null, since dlt's merge matches no null.
KEY = "_airbyte_key"
DELETED = "_ab_cdc_deleted_at"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DATE, _NUMBER = re.compile(r"\d{4}-\d\d-\d\d"), re.compile(r"-?\d+(\.\d+)?")
_UPSERT = """
    INSERT INTO highest VALUES (?, ?, ?)
    ON CONFLICT (resource, key) DO UPDATE SET cursor = excluded.cursor WHERE excluded.cursor >= cursor
"""


class Deduplicator:
    """For one read. A connector reads slices of a stream at once, so an older record can follow a newer one."""

    def __init__(self) -> None:
        # Without a name, SQLite keeps a small cache in memory, and the rest in a file that goes with the process.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE highest (resource, key, cursor, PRIMARY KEY (resource, key)) WITHOUT ROWID")
        self._position = 0

    def close(self) -> None:
        self._seen.close()

    def admit(self, chosen: Chosen, row: Json) -> bool:
        """Give the record its position, unless its key has had a higher cursor."""
        if path := chosen.stream.cursor_field:
            cursor: Any = row
            for name in path:
                cursor = cursor.get(name) if isinstance(cursor, dict) else None
            # The record of a deletion may hold no more than the key.
            if cursor is not None or not row.get(DELETED):
                values = chosen.resource, key_of(row, chosen.key_fields), _rank(cursor)
                if not self._seen.execute(_UPSERT, values).rowcount:
                    return False
        self._position += 1
        row[POSITION] = self._position
        return True


def key_of(row: Json, fields: Sequence[tuple[str, str]]) -> str:
    """Equal for keys that are equal in the table, such as 1 and 1.0. `fields` are names with their column types.

    It is stored in tables, so it must never change.
    """
    parts = [_canonical(row.get(name), kind) for name, kind in fields]
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()


def _canonical(value: Any, kind: str) -> str | None:
    if kind in ("timestamp", "timestamptz") and isinstance(value, str):
        value = _rank(value)
    elif isinstance(value, float) and value.is_integer() and kind != "text":
        value = int(value)
    return None if value is None else str(value)


def _rank(cursor: Any) -> int | float | str:
    """A value that sorts as the cursor does: times by their instant, digits by their number, and null first."""
    if cursor is None:
        return float("-inf")
    text = str(cursor)
    if _DATE.match(text):
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
    if isinstance(cursor, float) or _NUMBER.fullmatch(text):
        return int(text) if text.isdecimal() and len(text) < 20 and int(text) < 2**63 else float(text)
    return text
