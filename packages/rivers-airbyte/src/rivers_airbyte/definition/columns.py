"""The columns of a stream, from its JSON schema."""

from collections.abc import Mapping
from typing import Any

import rivers_integration_kit as kit

_BY_TYPE = {
    "boolean": "boolean",
    "integer": "bigint",
    "number": "double",
    "string": "text",
    "object": "json",
    "array": "json",
}


def columns_of(properties: Mapping[str, Any], mixed: str = "json") -> list[kit.Column]:
    """The top-level fields of a stream. `mixed` is the type of one that has several types, or none."""
    columns = []
    for name, schema in properties.items():
        schema = schema if isinstance(schema, Mapping) else {}  # `true` is a schema too
        types, description = _types(schema), schema.get("description")
        kind = "double" if types == {"bigint", "double"} else types.pop() if len(types) == 1 else ""
        columns.append(kit.Column(name, kind or mixed, description if isinstance(description, str) else None))
    return columns


def _types(schema: Mapping[str, Any]) -> set[str]:
    if choices := schema.get("oneOf") or schema.get("anyOf"):
        return {kind for choice in choices if isinstance(choice, Mapping) for kind in _types(choice)}
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    return {_sql_type(str(name), schema) for name in names if name != "null"}


def _sql_type(name: str, schema: Mapping[str, Any]) -> str:
    match name, schema.get("format"), schema.get("airbyte_type"):
        case "number", _, "integer":
            return "bigint"
        case "string", "date-time", "timestamp_without_timezone":
            return "timestamp"
        case "string", "date-time", _:
            return "timestamptz"
        case ("string", "date", _) | ("string", "time", "time_without_timezone"):
            return str(schema["format"])
    return _BY_TYPE.get(name, "")
