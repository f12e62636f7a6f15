"""Decides which record of a key wins in a merged stream: the highest cursor, and of equal ones the last."""

import hashlib
import json
import sqlite3
from collections.abc import Sequence
from typing import Any

from rivers_airbyte.connectors.config import Json
from rivers_airbyte.connectors.cursors import cursor_of, rank
from rivers_airbyte.connectors.streams import Chosen

# dlt keeps the record with the highest of these.
POSITION = "_airbyte_position"
# Stands for a key whose fields may be null, since dlt's merge matches no null.
KEY = "_airbyte_key"
DELETED = "_ab_cdc_deleted_at"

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
            cursor = cursor_of(row, path)
            # The record of a deletion may hold no more than the key.
            if cursor is not None or not row.get(DELETED):
                values = chosen.resource, key_of(row, chosen.key_fields), rank(cursor)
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
        value = rank(value)
    elif isinstance(value, float) and value.is_integer() and kind != "text":
        value = int(value)
    return None if value is None else str(value)
