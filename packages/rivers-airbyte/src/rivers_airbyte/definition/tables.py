"""The table that a stream lands in, by the naming rules in the source of Airbyte's destinations."""

import math
import re
import unicodedata
from collections.abc import Callable

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteDestination, AirbyteStream


def unaccented(name: str) -> str:
    return "".join(each for each in unicodedata.normalize("NFKD", name) if unicodedata.category(each)[0] != "M")


def _ascii(name: str) -> str:
    return re.sub(r"\s+|\W", "_", unaccented(name), flags=re.ASCII)


def _no_digit_first(name: str) -> str:
    return re.sub(r"^(?=\d)", "_", name)


def _identifier(name: str) -> str:
    return _no_digit_first(_ascii(name))


Rule = Callable[[str], str]

_TABLE_RULES: dict[str, Rule] = {
    "bigquery": _identifier,
    "clickhouse": _identifier,
    "databricks": lambda name: _ascii(name).lower(),
    "duckdb": lambda name: f"_airbyte_raw_{name}",
    "motherduck": lambda name: _no_digit_first(re.sub(r"[^a-z0-9]", "_", name.lower())),
    "mysql": _ascii,
    "postgres": _identifier,
    "redshift": lambda name: _identifier(name).lower(),
    "snowflake": str.upper,
}
# BigQuery hides a dataset that starts with `_`.
_SCHEMA_RULES = _TABLE_RULES | {"bigquery": lambda name: re.sub("^_", "n_", _ascii(name))}
_LONGEST_NAME = {"postgres": 63, "mysql": 64, "redshift": 127}
_NEVER_CUT = 20


def is_database(destination: AirbyteDestination) -> bool:
    """Certainly so. Any other may be an application, such as HubSpot."""
    return destination.destination_type in _TABLE_RULES


def table_of(connection: AirbyteConnection, stream: AirbyteStream, derived: str | None = None) -> kit.TableAddress:
    """Where the stream's table is, or a table derived from it, which keeps its given name."""
    destination = connection.destination or AirbyteDestination()
    kind = destination.destination_type
    table = derived or _TABLE_RULES.get(kind, str)(f"{connection.prefix or ''}{stream.name}")
    if kind in ("duckdb", "motherduck"):  # these ignore namespaces
        return kit.TableAddress(table, destination.default_schema, destination.database, kind)
    schema = _namespace(connection, stream) or destination.default_schema or ""
    return kit.TableAddress(table, _SCHEMA_RULES.get(kind, str)(schema), destination.database, kind)


def doubts_about(connection: AirbyteConnection, table: kit.TableAddress) -> dict[str, str]:
    """Metadata for what else the table may be called. A dbt source of such a name is an error, not unlinked."""
    kind = connection.destination.destination_type if connection.destination else ""
    name = table.name
    if kind not in _TABLE_RULES:
        name = re.sub(r"^(?=\d)|[^a-zA-Z0-9_]+", "*", name)
    elif len(table.name) > _LONGEST_NAME.get(kind, math.inf):
        name = f"{name[:_NEVER_CUT]}*"
    if not table.schema:
        return {
            "table/pattern": f"*.{name}",
            "table/unknown": "Its schema is not known: set `table/schema`, or schema=.",
        }
    advice = "The destination may change this table's name: set `table/name` in asset_def_fn."
    return {} if name == table.name else {"table/pattern": f"{table.schema}.{name}", "table/unknown": advice}


def _namespace(connection: AirbyteConnection, stream: AirbyteStream) -> str | None:
    if connection.namespace_definition == "custom_format":
        return (connection.namespace_format or "").replace("${SOURCE_NAMESPACE}", stream.namespace or "").strip()
    return stream.namespace if connection.namespace_definition == "source" else None
