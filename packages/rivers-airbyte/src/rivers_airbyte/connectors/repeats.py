"""Keeps an incremental append from loading again the records that its connector sends again.

Most connectors resume at their cursor's value. Some look further back, and some send each record without a cursor
every time. What comes again has then come in the read before, or stands at the cursor, so those records are remembered.
"""

import base64
import collections
import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from rivers_airbyte.connectors.column_types import RELOAD
from rivers_airbyte.connectors.config import Json
from rivers_airbyte.connectors.cursors import DATE, Rank, cursor_of, rank
from rivers_airbyte.connectors.streams import Chosen
from rivers_airbyte.errors import AirbyteError

MOST_REMEMBERED = 100_000
_PROBES, _HASH_SIZE = 100, 8
# A state has a value for each partition, and may hold only the day of a cursor that is a time.
_LIKELIEST_FIRST = """
    WITH floors AS (
        SELECT max(cursor) AS cursor FROM loaded
        UNION ALL
        SELECT max(cursor) FROM named WHERE is_time OR cursor IN (SELECT cursor FROM loaded)
    )
    SELECT cursor, hash, is_sent + 2 * coalesce(
        cursor >= (SELECT min(cursor) FROM floors) OR cursor IN (SELECT cursor FROM named), 0
    ) AS chance
    FROM loaded ORDER BY min(chance, 2) DESC, cursor IS NULL DESC, cursor DESC, rowid DESC LIMIT ?
"""


class Repeats:
    """For one read of one stream.

    What is remembered between reads has `hashes`, pairs of a cursor's rank and the hashes of its records, with one for
    each copy. `probes` has the hashes of the newest records that were forgotten. If one comes, so may the others.

    Args:
        chosen: The stream.
        remembered: What the last read gave.
        state: The state message that this read starts from.
    """

    def __init__(self, chosen: Chosen, remembered: Json | None, state: Json | None = None) -> None:
        self._stream, self._keeps_all, self._remembered = chosen.stream, chosen.keeps_repeats, remembered
        # The first release remembered nothing, so a record is new only if it is plainly past the state's cursor.
        self._old_cursors = self._named(state) if state and not remembered else None
        earlier = [(at, each) for at, text in (remembered["hashes"] if remembered else []) for each in _split(text)]
        self._ranks = {digest: at for at, digest in earlier}
        self._expected = collections.Counter(digest for _, digest in earlier)
        self._probes = dict.fromkeys(_split(remembered["probes"]) if remembered else [])
        # Which records matter is known only from the last state, so all wait in a file that goes with the process.
        self._all = sqlite3.connect("", check_same_thread=False)
        self._all.executescript("CREATE TABLE loaded (cursor, hash, is_sent); CREATE TABLE named (cursor, is_time)")

    def close(self) -> None:
        self._all.close()

    def admit(self, row: Json) -> bool:
        """False as many times as earlier reads have loaded this very record."""
        path, digest = self._stream.cursor_field, _hash(row)
        cursor = cursor_of(row, path) if path else None
        self._all.execute("INSERT INTO loaded VALUES (?, ?, 1)", (None if cursor is None else rank(cursor), digest))
        if is_known := self._expected.get(digest, 0) > 0:
            self._expected[digest] -= 1
        if self._keeps_all:
            return True
        if is_known and not path:
            raise self._refusal("is like one of an earlier read, and the stream has no cursor_field", "a cursor_field")
        if not is_known and digest in self._probes:
            raise self._refusal(f"comes again from further back than the {MOST_REMEMBERED:,} that can be remembered")
        if self._old_cursors is not None and not _is_past(cursor, self._old_cursors):
            raise self._refusal("may have been loaded by rivers-airbyte 0.1.0, which remembered no records")
        return not is_known

    def remembered(self, state: Json | None) -> Json | None:
        """The loaded records that a read from this state message may send again."""
        if not self._all.total_changes and (self._remembered or self._old_cursors is not None):
            return self._remembered
        unsent = [(self._ranks[digest], digest) for digest in self._expected.elements()]
        self._all.executemany("INSERT INTO loaded VALUES (?, ?, 0)", unsent)
        named = [(rank(value), bool(DATE.match(str(value)))) for value in self._named(state)]
        self._all.executemany("INSERT INTO named VALUES (?, ?)", named)
        kept: dict[Rank | None, list[bytes]] = {}
        probes: list[bytes] = []
        for number, (at, digest, chance) in enumerate(self._all.execute(_LIKELIEST_FIRST, [MOST_REMEMBERED + _PROBES])):
            (kept.setdefault(at, []) if chance and number < MOST_REMEMBERED else probes).append(digest)
        hashes = [[at, _join(sorted(digests))] for at, digests in kept.items()]
        return {"hashes": hashes, "probes": _join([*probes, *self._probes][:_PROBES])}

    def _named(self, state: Json | None) -> list[Any]:
        return list(_values(state, self._stream.cursor_field[-1])) if state and self._stream.cursor_field else []

    def _refusal(self, what: str, remedy: str = "a primary_key") -> AirbyteError:
        return AirbyteError(
            f"A record of {self._stream.label} {what}, so repeats cannot be told from new records. Give the stream "
            f'{remedy}, or use sync_mode="full_refresh_overwrite", and {RELOAD}. To append all that the connector '
            f"sends, for once or for good, pass connector_source keep_repeats=[{self._stream.label!r}]."
        )


def _is_past(cursor: Any, named: Sequence[Any]) -> bool:
    """A cursor that is spelled another way, such as a day for a time, cannot be compared."""

    def is_past(value: Any) -> bool:
        one, other = rank(cursor), rank(value)
        is_alike = len(str(cursor)) == len(str(value)) or not (DATE.match(str(cursor)) or DATE.match(str(value)))
        return is_alike and isinstance(one, str) == isinstance(other, str) and one > other  # type: ignore[operator]

    return cursor is not None and bool(named) and all(map(is_past, named))


def _hash(row: Json) -> bytes:
    """It is stored, so it must never change. A field that is null is one that is missing, as in the table."""
    text = json.dumps({name: value for name, value in row.items() if value is not None}, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=_HASH_SIZE).digest()


def _join(digests: Sequence[bytes]) -> str:
    return base64.b64encode(b"".join(digests)).decode()


def _split(text: str) -> list[bytes]:
    joined = base64.b64decode(text)
    return [joined[start : start + _HASH_SIZE] for start in range(0, len(joined), _HASH_SIZE)]


def _values(state: Any, field: str) -> Iterator[Any]:
    """The cursor's values in a state. Connectors put them under the field's name, and those of databases `cursor`."""
    for key, inner in state.items() if isinstance(state, dict) else enumerate(state):
        if isinstance(inner, dict | list):
            yield from _values(inner, field)
        elif key in (field, "cursor") and inner is not None:
            yield inner
