"""Describes what dbt v2 has built, once it has ended: only then does it write its manifest, and let go of DuckDB."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import shortened
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.results.events import Described, Log
from rivers_dbt.run.launch import Request
from rivers_dbt.run.warehouse import Answer, ColumnsOf, ask

# Here one query for many tables is exact and costs nothing. Elsewhere the catalog rounds types, lags, or is billed.
_CATALOGS = {
    "duckdb": """
        select database_name, schema_name, table_name, column_name, data_type, comment from duckdb_columns()
        where lower(table_name) in ({}) order by column_index
    """,
    "postgres": """
        select current_database()::text, nspname::text, relname::text, attname::text, format_type(atttypid, atttypmod),
            col_description(attrelid, attnum)
        from pg_attribute join pg_class c on c.oid = attrelid join pg_namespace n on n.oid = relnamespace
        where attnum > 0 and not attisdropped and lower(relname) in ({}) order by attnum
    """,
}

_Node = Mapping[str, Any]


def describe(
    unique_ids: Iterable[str], manifest: Manifest, request: Request, masker: kit.Masker
) -> Iterator[Described | Log]:
    """What the request's report asks for, of each of these tables. What cannot be fetched gives a warning."""
    report, nodes = request.report, [manifest.entries[key].props for key in unique_ids if manifest.is_table(key)]
    of_columns = _column_questions(nodes, manifest.adapter) if report.columns and nodes else []
    counts = [f"select count(*) from {node['relation_name']}" for node in nodes] if report.row_count else []
    answers = ask(request, masker, [*of_columns, *counts])
    listed, counted = answers[: len(of_columns)], answers[len(of_columns) :]
    for what, some in (("columns", listed), ("row count", counted)):
        for error in dict.fromkeys(answer.error for answer in some if answer.error):
            yield Log("warn", f"Could not fetch the {what} for the metadata: {error}")
    columns = _by_node(nodes, listed, manifest.adapter) if listed else [[] for _ in nodes]
    missing = [node["unique_id"] for node, found in zip(nodes, columns, strict=True) if not found]
    if listed and missing and not any(answer.error for answer in listed):
        yield Log("warn", f"The warehouse's catalog has no columns for {', '.join(missing)}.")
    for node, found, count in zip(nodes, columns, counted or [Answer()] * len(nodes), strict=True):
        sql = node.get("compiled_code") if report.compiled_sql else None
        rows = int(count.rows[0][0]) if count.rows else None
        yield Described(node["unique_id"], _with_descriptions(found, node), sql and shortened(sql), rows)


def _column_questions(nodes: Sequence[_Node], adapter: str) -> Sequence[str | ColumnsOf]:
    if adapter not in _CATALOGS:
        return [ColumnsOf(node["database"], node["schema"], node["alias"]) for node in nodes]
    return [_CATALOGS[adapter].format(", ".join("lower('{}')".format(n["alias"].replace("'", "''")) for n in nodes))]


def _by_node(nodes: Sequence[_Node], answers: Sequence[Answer], adapter: str) -> list[list[kit.Column]]:
    if adapter not in _CATALOGS:
        return [[kit.Column(*row) for row in answer.rows] for answer in answers]
    by_table: dict[tuple[str, ...], list[kit.Column]] = {}
    for row in answers[0].rows:
        by_table.setdefault(_key(*row[:3]), []).append(kit.Column(*row[3:]))
    return [by_table.get(_key(node["database"], node["schema"], node["alias"]), []) for node in nodes]


def _with_descriptions(columns: list[kit.Column], node: _Node) -> list[kit.Column]:
    texts = {name.casefold(): column.get("description") for name, column in (node.get("columns") or {}).items()}
    return [kit.Column(each.name, each.type, texts.get(each.name.casefold()) or each.description) for each in columns]


def _key(*parts: object) -> tuple[str, ...]:
    return tuple(str(part or "").casefold() for part in parts)
