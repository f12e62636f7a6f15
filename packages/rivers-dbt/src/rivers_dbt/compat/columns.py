"""Reads tables' columns with their exact types, in a way that the warehouse does not bill."""

from collections.abc import Iterator
from typing import Any

# A name, a type and a comment.
Column = tuple[str, str, str | None]

# Here one query for many tables is exact and costs nothing. Elsewhere the catalog rounds types, lags, or is billed.
HAS_CHEAP_CATALOG = ("duckdb", "postgres")

_DUCKDB_COLUMNS = """
    select database_name as table_database, schema_name as table_schema, table_name,
        column_name, column_index, data_type as column_type, comment as column_comment
    from duckdb_columns() where lower(table_name) in ({})
"""
# These answer from metadata, with the name and the type first. The adapters' own column classes drop sizes.
_DESCRIBE = {"clickhouse": "describe table {}", "snowflake": "describe table {}", "trino": "describe {}"}
_BIGQUERY_NAMES = {"BOOLEAN": "BOOL", "FLOAT": "FLOAT64", "INTEGER": "INT64"}


def columns_of(adapter: Any, nodes: list[Any]) -> dict[str, list[Column]]:
    """By unique id. The thread must have a connection."""
    if adapter.type() not in HAS_CHEAP_CATALOG:
        return {node.unique_id: list(_of_one(adapter, _relation(adapter, node))) for node in nodes}
    rows = _duckdb_catalog(adapter, nodes) if adapter.type() == "duckdb" else _catalog(adapter, nodes)
    by_table: dict[tuple[str, ...], list[Column]] = {}
    for row in sorted(rows, key=lambda row: int(row["column_index"])):
        column = (str(row["column_name"]), str(row["column_type"]), row.get("column_comment"))
        by_table.setdefault(_key(row["table_database"], row["table_schema"], row["table_name"]), []).append(column)
    return {node.unique_id: by_table.get(_key(node.database, node.schema, node.alias), []) for node in nodes}


def _of_one(adapter: Any, relation: Any) -> Iterator[Column]:
    if statement := _DESCRIBE.get(adapter.type()):
        for row in adapter.execute(statement.format(relation), fetch=True)[1]:
            yield str(row[0]), str(row[1]), None
    elif adapter.type() == "bigquery":  # a call of the API, and no job
        for field in adapter.connections.get_bq_table(relation.database, relation.schema, relation.identifier).schema:
            yield field.name, _bigquery_type(field), field.description
    else:
        for column in adapter.get_columns_in_relation(relation):
            # `data_type` calls every text a varchar, and makes up a size.
            size = f"({column.char_size})" if column.char_size else ""
            yield column.name, column.dtype + size if column.is_string() else column.data_type, None


def _bigquery_type(field: Any) -> str:
    name: str = _BIGQUERY_NAMES.get(field.field_type, field.field_type)
    if field.fields:
        name = f"STRUCT<{', '.join(f'{each.name} {_bigquery_type(each)}' for each in field.fields)}>"
    elif sizes := [str(size) for size in (field.precision, field.scale, field.max_length) if size is not None]:
        name += f"({', '.join(sizes)})"
    elif element := getattr(field, "range_element_type", None):
        name += f"<{element.element_type}>"
    return f"ARRAY<{name}>" if field.mode == "REPEATED" else name


def _catalog(adapter: Any, nodes: list[Any]) -> Any:
    schemas = frozenset((node.database, node.schema) for node in nodes)
    return adapter.get_filtered_catalog(nodes, schemas, {_relation(adapter, node) for node in nodes})[0]


def _duckdb_catalog(adapter: Any, nodes: list[Any]) -> Any:
    """The adapter's own query compares each of the nodes with every column of the database."""
    names = ", ".join("lower('{}')".format(node.alias.replace("'", "''")) for node in nodes)
    _, cursor = adapter.connections.add_query(_DUCKDB_COLUMNS.format(names), auto_begin=False)
    fields = [field[0] for field in cursor.description]
    return [dict(zip(fields, row, strict=True)) for row in cursor.fetchall()]


def _relation(adapter: Any, node: Any) -> Any:
    return adapter.Relation.create_from(adapter.config, node)


def _key(*parts: object) -> tuple[str, ...]:
    return tuple(str(part or "").casefold() for part in parts)
