"""The metadata of a materialization."""

from collections.abc import Sequence
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_sling.definition.tables import table_of
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.results.events import Outcome


def kit_column(column: SourceColumn, prefix: str) -> kit.Column:
    kind = f"{column.type[1:]}[]" if column.type.startswith("_") else column.type  # as PostgreSQL names its arrays
    is_sized = column.precision and kind in ("numeric", "decimal")
    return kit.Column(prefix + column.name, f"{kind}({column.precision},{column.scale})" if is_sized else kind)


def metadata_of(stream: str, outcomes: Sequence[Outcome], *, is_wildcard: bool, to_files: bool) -> dict[str, Any]:
    def total(attribute: str) -> Any:
        known = [value for outcome in outcomes if (value := getattr(outcome, attribute)) is not None]
        return sum(known) if known else None

    logged = [outcome.object for outcome in outcomes if outcome.object]
    objects = logged if to_files else [str(table_of(name) or name) for name in logged]
    size, seconds = total("size"), total("seconds")
    return {  # by use, since the web UI lists only the first few
        "sling/object": None if is_wildcard else min(objects, default=None),
        "sling/objects": sorted(objects) if is_wildcard else None,
        "sling/duration": None if seconds is None else rs.MetadataValue.duration(seconds),
        "sling/bytes": None if size is None else rs.MetadataValue.bytes(size),
        "sling/rows_written": total("rows"),
        "sling/stream": stream,
    }
