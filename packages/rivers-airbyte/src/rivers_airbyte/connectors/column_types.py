"""Keeps a destination from changing a value to make it fit its column."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dlt
from dlt.common.schema.utils import has_table_seen_data
from dlt.extract import DltResource

from rivers_airbyte.connectors.protocol import Json
from rivers_airbyte.errors import AirbyteError

_EXACT_IN_A_DOUBLE = 2**53
_HOLDS: dict[str, tuple[type, ...]] = {"bigint": (int,), "double": (int, float), "bool": (bool,)}
_RELOAD = 'load once with refresh="drop_resources"'


def retyped(resource: DltResource) -> dict[str, str]:
    """The fields whose type is no longer their column's, each with the column's. Ask before the first row.

    dlt would take the new type into its schema and leave the table as it is, so that a `bigint` rounds 10.6 to 11.
    """
    hints: Any = resource.columns
    return {
        name: column["data_type"]
        for table, name, column in _columns(resource)
        if has_table_seen_data(table) and hints[name].get("data_type", column["data_type"]) != column["data_type"]
    }


def keep_types(resource: DltResource, kept: Mapping[str, str]) -> None:
    """After the last row, make dlt's schema say again what the table has."""
    for _, name, column in _columns(resource):
        if name in kept:
            column["data_type"] = kept[name]


def check_rows(resource: DltResource, rows: Sequence[Json], kept: Mapping[str, str]) -> None:
    hints: Any = resource.columns
    for name, kind in kept.items():
        fitting = (type(None), *_HOLDS.get(kind, ()))
        if kind != "text" and any(type(row.get(name)) not in fitting for row in rows):
            raise AirbyteError(
                f"{name} of {resource.name} is now {hints[name]['data_type']}, but its column is {kind}, which could "
                f"change its values. To drop the table and read the stream from its start, {_RELOAD}."
            )
    # Connectors call many ids a `number`.
    for name in [name for name, column in hints.items() if kept.get(name, column.get("data_type")) == "double"]:
        if any(type(value := row.get(name)) is int and abs(value) > _EXACT_IN_A_DOUBLE for row in rows):
            raise AirbyteError(
                f"{name} of {resource.name} holds a whole number that a double would round. Give it another type: "
                f'source.resources["{resource.name}"].apply_hints(columns={{"{name}": {{"data_type": "bigint"}}}}). '
                f"If the table exists, also {_RELOAD}."
            )


def _columns(resource: DltResource) -> Iterator[tuple[Any, str, Any]]:
    """Each table of the resource in dlt's schema, with each field and its column."""
    schema = dlt.current.source_schema()
    hints: Any = resource.columns
    for table in schema.data_tables():
        if table.get("resource") == resource.name:
            for name in hints:
                if (column := table["columns"].get(schema.naming.normalize_path(name))) and "data_type" in column:
                    yield table, name, column
