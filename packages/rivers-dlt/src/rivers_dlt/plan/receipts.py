"""A receipt: what a partition has appended. It stays in the destination, so that no second run appends it again."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from rivers_dlt.errors import Refused

_VERSION = 1

Span = tuple[str, str]


@dataclass(frozen=True)
class Receipt:
    """For one root table.

    Attributes:
        schema: The name of dlt's schema.
        partition: The partition's key.
        table: The root table.
        writers: The resources that gave the rows.
        rows: How many.
        checksum: Of the rows as they were extracted.
        load_id: What finds them in the destination. None when they hold no load id.
    """

    schema: str
    partition: str
    table: str
    writers: list[str]
    rows: int
    checksum: str
    load_id: str | None

    @classmethod
    def from_stored(cls, text: str) -> Self:
        stored = json.loads(text)
        if stored.pop("version") > _VERSION:
            raise Refused("This partition was loaded by a newer rivers-dlt. Upgrade it.")
        return cls(**stored)

    def stored(self) -> str:
        return json.dumps({"version": _VERSION} | dataclasses.asdict(self))


def span_of(partition: str, window: list[str] | None) -> Span:
    """Two numbers of 14 digits, which begin a receipt's id. Partitions share rows when their spans overlap."""
    if window and "=" not in partition:  # a key of several dimensions has more than its window
        start, end = (f"{datetime.fromisoformat(each):%Y%m%d%H%M%S}".zfill(14) for each in window)
        return start, end
    number = 8 * 10**13 + int(hashlib.sha256(partition.encode()).hexdigest(), 16) % 10**13  # after any real time
    return str(number), str(number + 1)


def is_within(receipt_id: str, span: Span) -> bool:
    start, end, *_ = receipt_id.split("_")
    return end > span[0] and start < span[1]
