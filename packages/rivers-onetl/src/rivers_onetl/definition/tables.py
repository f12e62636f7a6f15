"""Where a table is, and what its columns are."""

import re
from typing import TYPE_CHECKING, Any

import rivers as rs

import rivers_integration_kit as kit

if TYPE_CHECKING:
    from pyspark.sql.types import DataType, StructType

_PART = r'(?:"[^"]+"|`[^`]+`|\[[^\]]+\]|[^."`\[\]]+)'


def table_metadata(target: str, *, database: str | None = None) -> dict[str, str]:
    """The `table/*` keys for an asset's `metadata=`. dbt sources find their loader by them.

    Args:
        target: As a `DBWriter` takes it: `table`, `schema.table` or `database.schema.table`. Parts may be quoted.
        database: The connection's database, when the target does not name one.
    """
    if not re.fullmatch(rf"{_PART}(\.{_PART}){{0,2}}", target):
        raise ValueError(f"{target!r} is not of the form table, schema.table or database.schema.table.")
    parts = [part.strip('"`[]') for part in re.findall(_PART, target)]
    *_, named_database, schema, name = ["", "", *parts]
    return kit.table_metadata(schema, name, database=named_database or database)


def table_address(connection: Any, table: str) -> str:
    """`host:port/database/schema.table`, the name under which every plugin locks that table."""
    return f"{connection.instance_url.partition('://')[2] or connection.instance_url}/{table}".replace('"', "")


def column_schema(schema: "StructType") -> rs.MetadataValue:
    return kit.column_schema(
        kit.Column(field.name, _sql_type(field.dataType), field.metadata.get("comment"), field.nullable)
        for field in schema.fields
    )


def _sql_type(kind: "DataType") -> str:
    if element := getattr(kind, "elementType", None):
        return f"{_sql_type(element)}[]"
    return "real" if kind.simpleString() == "float" else kind.simpleString()
