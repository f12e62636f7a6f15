"""Keeps a destination from changing a value to make it fit its column."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from dlt.extract import DltResource

from rivers_airbyte.compat.dlt_schema import columns_in, loaded_tables
from rivers_airbyte.connectors.config import Json
from rivers_airbyte.errors import AirbyteError

_EXACT_IN_A_DOUBLE = 2**53
_HOLDS: dict[str, tuple[type, ...]] = {"bigint": (int,), "double": (int, float), "bool": (bool,)}
RELOAD = 'load once with refresh="drop_resources"'


def retyped(resource: DltResource) -> dict[str, str]:
    """The fields whose type is no longer their column's, each with the column's. Ask before the first row.

    dlt would take the new type into its schema and leave the table as it is, so that a `bigint` rounds 10.6 to 11.
    """
    hints: Any = resource.columns
    return {
        name: column["data_type"]
        for name, column in columns_in(loaded_tables(resource), resource)
        if hints[name].get("data_type", column["data_type"]) != column["data_type"]
    }


def check_rows(resource: DltResource, rows: Sequence[Json], kept: Mapping[str, str]) -> None:
    hints: Any = resource.columns
    for name, kind in kept.items():
        fitting = (type(None), *_HOLDS.get(kind, ()))
        if kind != "text" and any(type(row.get(name)) not in fitting for row in rows):
            raise AirbyteError(
                f"{name} of {resource.name} is now {hints[name]['data_type']}, but its column is {kind}, which could "
                f"change its values. To drop the table and read the stream from its start, {RELOAD}."
            )
    # Connectors call many ids a `number`.
    for name in [name for name, column in hints.items() if kept.get(name, column.get("data_type")) == "double"]:
        for row in rows:
            python_type = type(row.get(name))
            if python_type is Decimal or (python_type is int and abs(row[name]) > _EXACT_IN_A_DOUBLE):
                hint = '"decimal", "precision": 38, "scale": 18' if python_type is Decimal else '"bigint"'
                raise AirbyteError(
                    f"{name} of {resource.name} holds a number that a double would round. Give it another type: "
                    f'source.resources["{resource.name}"].apply_hints(columns={{"{name}": {{"data_type": {hint}}}}}). '
                    f"If the table exists, also {RELOAD}."
                )
