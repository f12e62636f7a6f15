"""The columns that a source still has. dlt's schema and tables keep every column that it ever had."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import rivers_integration_kit as kit
from rivers_dlt.results.metadata import column_of

_VERSION = 1
# Fewer rows may all have an optional field by chance.
_ENOUGH_ROWS = 100


@dataclass(frozen=True)
class Sample:
    """The top-level fields of a reading, named as columns.

    Attributes:
        rows: How many of its first rows were looked at.
        in_any: The fields that one of those has, be it null.
        in_all: Those that each has.
        declared: Those that the resource's hints name.
    """

    rows: int
    in_any: set[str]
    in_all: set[str]
    declared: set[str]


def remember(before: Mapping[str, Any] | None, sample: Sample) -> dict[str, Any]:
    """A field is gone when it is no longer declared, or when every row used to have it and now none has."""
    if not before or before["version"] != _VERSION:
        before = {"rows": 0, "in_all": sample.in_all, "declared": (), "gone": ()}
    declared = set(before["declared"])
    expected = {*before["gone"], *(before["in_all"] if before["rows"] >= _ENOUGH_ROWS else ())}
    gone = (expected | (declared - sample.declared)) - sample.in_any - (sample.declared - declared)
    is_new = sample.in_all - set(before["in_all"]) if gone - set(before["gone"]) else set()  # as after a renaming
    return {
        "version": _VERSION,
        "rows": min(before["rows"] + sample.rows, _ENOUGH_ROWS),
        "in_all": sorted(sample.in_all & {*before["in_all"], *(is_new if sample.rows >= _ENOUGH_ROWS else ())}),
        "declared": sorted(sample.declared),
        "gone": sorted(gone),
    }


def of_source(columns: Iterable[Mapping[str, Any]], gone: Collection[str], separator: str) -> list[kit.Column]:
    """Without dlt's own. A value that fits no longer goes into a variant column, which counts as a change of type."""
    typed = [each for each in columns if "data_type" in each and not each["name"].lower().startswith("_dlt")]
    found = {each["name"]: column_of(each) for each in typed if not each.get("variant")}
    for variant in [each for each in typed if each.get("variant")]:
        if column := found.get(variant["name"].rpartition(separator)[0]):
            found[column.name] = column._replace(type=f"{column.type} or {column_of(variant).type}")
    prefixes = tuple(name + separator for name in gone)
    return [column for name, column in found.items() if not (name + separator).startswith(prefixes)]
