"""Keeps an incremental append from loading again the records at its cursor, which most connectors send again."""

import base64
import collections
import hashlib
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from rivers_airbyte.connectors.config import Json
from rivers_airbyte.connectors.cursors import DATE, Rank, cursor_of, rank
from rivers_airbyte.connectors.streams import Chosen
from rivers_airbyte.errors import AirbyteError

MOST_REMEMBERED = 100_000
_HASH_SIZE = 8
# A state has a value for each partition, and may hold only the day of a cursor that is a time.
_MAY_COME_AGAIN = """
    WITH floors AS (
        SELECT max(cursor) AS cursor FROM loaded
        UNION ALL
        SELECT max(cursor) FROM named WHERE is_time OR cursor IN (SELECT cursor FROM loaded)
    )
    SELECT cursor, count(*), count(hash) FROM loaded
    WHERE cursor >= (SELECT min(cursor) FROM floors) OR cursor IN (SELECT cursor FROM named)
    GROUP BY cursor ORDER BY cursor DESC
"""


class Repeats:
    """For one read of one stream.

    What is remembered between reads has `hashes`, pairs of a cursor's rank and the hashes of its records, with one for
    each copy. `forgotten` is the lowest and the highest rank whose records were too many to remember, or is empty.
    """

    def __init__(self, chosen: Chosen, remembered: Json | None) -> None:
        self._stream = chosen.stream
        self._forgotten = remembered["forgotten"] if remembered else []
        earlier = [(at, each) for at, text in (remembered["hashes"] if remembered else []) for each in _split(text)]
        self._expected = collections.Counter(each for _, each in earlier)
        # Which records matter is known only from the last state, so all wait in a file that goes with the process.
        self._all = sqlite3.connect("", check_same_thread=False)
        self._all.executescript("CREATE TABLE loaded (cursor, hash); CREATE TABLE named (cursor, is_time)")
        self._all.executemany("INSERT INTO loaded VALUES (?, ?)", earlier + [(at, None) for at in self._forgotten])

    def close(self) -> None:
        self._all.close()

    def admit(self, row: Json) -> bool:
        """False as many times as earlier reads have loaded this very record."""
        if (cursor := cursor_of(row, self._stream.cursor_field)) is None:
            return True
        at, digest = rank(cursor), _hash(row)
        if self._expected[digest]:
            self._expected[digest] -= 1
            return False
        if self._forgotten and _order(self._forgotten[0]) <= _order(at) <= _order(self._forgotten[1]):
            raise AirbyteError(
                f"{self._stream.label} has more than {MOST_REMEMBERED:,} records at its cursor, so those that the "
                "connector sends again cannot be told from new ones. Give the stream a primary_key and let it be "
                'merged, or use sync_mode="full_refresh_overwrite". Then load once with refresh="drop_resources".'
            )
        self._all.execute("INSERT INTO loaded VALUES (?, ?)", (at, digest))
        return True

    def remembered(self, state: Json) -> Json:
        """The loaded records that a read from this state message may send again."""
        named = [(rank(value), bool(DATE.match(str(value)))) for value in _named(state, self._stream.cursor_field[-1])]
        self._all.executemany("INSERT INTO named VALUES (?, ?)", named)
        kept: dict[Rank, list[bytes]] = {}
        forgotten: list[Rank] = []
        room = MOST_REMEMBERED
        for at, count, known in self._all.execute(_MAY_COME_AGAIN):
            if known == count <= room:
                kept[at] = []
                room -= count
            else:
                forgotten = [at, forgotten[1] if forgotten else at]
        for at, digest in self._all.execute("SELECT cursor, hash FROM loaded"):
            if at in kept:
                kept[at].append(digest)
        hashes = [[at, base64.b64encode(b"".join(sorted(digests))).decode()] for at, digests in kept.items()]
        return {"hashes": hashes, "forgotten": forgotten}


def _hash(row: Json) -> bytes:
    """It is stored, so it must never change. A field that is null is one that is missing, as in the table."""
    text = json.dumps({name: value for name, value in row.items() if value is not None}, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=_HASH_SIZE).digest()


def _split(text: str) -> list[bytes]:
    joined = base64.b64decode(text)
    return [joined[start : start + _HASH_SIZE] for start in range(0, len(joined), _HASH_SIZE)]


def _order(at: Rank) -> tuple[bool, Any]:
    """As SQLite sorts: numbers before text."""
    return isinstance(at, str), at


def _named(state: Any, field: str) -> Iterator[Any]:
    """The cursor's values in a state. Connectors put them under the field's name, and those of databases `cursor`."""
    for key, inner in state.items() if isinstance(state, dict) else enumerate(state):
        if isinstance(inner, dict | list):
            yield from _named(inner, field)
        elif key in (field, "cursor") and inner is not None:
            yield inner
