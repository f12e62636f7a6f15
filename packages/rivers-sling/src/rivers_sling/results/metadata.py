"""The metadata of a materialization."""

from collections.abc import Sequence
from typing import Any

import rivers as rs

from rivers_sling.definition.tables import table_of
from rivers_sling.results.events import Outcome


def metadata_of(stream: str, outcomes: Sequence[Outcome], *, is_wildcard: bool, to_files: bool) -> dict[str, Any]:
    def total(attribute: str) -> Any:
        known = [value for outcome in outcomes if (value := getattr(outcome, attribute)) is not None]
        return sum(known) if known else None

    logged = [outcome.object for outcome in outcomes if outcome.object]
    objects = logged if to_files else [str(table_of(name) or name) for name in logged]
    size, seconds = total("size"), total("seconds")
    return {  # the web UI lists the first three
        "sling/rows_written": total("rows"),
        "sling/object": None if is_wildcard else min(objects, default=None),
        "sling/objects": sorted(objects) if is_wildcard else None,
        "sling/duration": None if seconds is None else rs.MetadataValue.duration(seconds),
        "sling/bytes": None if size is None else rs.MetadataValue.bytes(size),
        "sling/stream": stream,
    }
