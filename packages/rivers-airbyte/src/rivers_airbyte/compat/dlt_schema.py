"""What dlt's schema says about a resource's tables, while the resource is extracted."""

from collections.abc import Iterator, Mapping
from typing import Any

import dlt
from dlt.extract import DltResource

from rivers_airbyte.compat.versions import DLT


def loaded_tables(resource: DltResource) -> list[Any]:
    """Those of its tables that an earlier load has made. Ask before the first row, which makes dlt forget."""
    return _tables(resource, seen_data_only=True)


def columns_in(tables: list[Any], resource: DltResource) -> Iterator[tuple[str, Any]]:
    """Each field of the resource that has a column in these tables, with that column."""
    naming = dlt.current.source_schema().naming
    fields: Any = resource.columns
    for table in tables:
        for name in fields:
            if (column := table["columns"].get(naming.normalize_path(name))) and "data_type" in column:
                yield name, column


def set_types(resource: DltResource, types: Mapping[str, str]) -> None:
    """Change the types of these fields' columns in the schema. dlt has no call for that, but hands out its dicts."""
    for name, column in columns_in(_tables(resource), resource):
        column["data_type"] = types.get(name, column["data_type"])
    now = {name: column["data_type"] for name, column in columns_in(_tables(resource), resource)}
    if any(now.get(name) != kind for name, kind in types.items()):
        raise DLT.lapsed("keep the types of a table's columns")


def _tables(resource: DltResource, seen_data_only: bool = False) -> list[Any]:
    tables = dlt.current.source_schema().data_tables(seen_data_only=seen_data_only)
    return [table for table in tables if table.get("resource") == resource.name]


def primary_key(resource: DltResource) -> set[str]:
    """The resource's `primary_key` hint, which its user may have replaced."""
    hints = getattr(resource, "_hints", None) or {}
    if "write_disposition" not in hints:  # every resource of ours has one
        raise DLT.lapsed("find a stream's key")
    key = hints.get("primary_key") or ()
    return {key} if isinstance(key, str) else set() if callable(key) else set(key)
