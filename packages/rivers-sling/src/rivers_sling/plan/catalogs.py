"""Queries to the catalog of a source or a target, and what their answers mean."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.tables import Table, table_of
from rivers_sling.definition.variables import VARIABLE
from rivers_sling.plan import sql
from rivers_sling.plan.loads import Load, Route, column_key
from rivers_sling.plan.readings import SourceColumn

Rows = Sequence[Mapping[str, Any]]

ENFORCE_FOREIGN_KEYS = ("postgres", "mysql", "mariadb", "sqlserver", "azuresql")
LIST_COLUMNS = ("postgres", "mysql", "mariadb", "duckdb", "motherduck", "ducklake", "sqlite")
_MOST_PARTS = 200  # of one query, since SQLite limits them
_IGNORE_FOREIGN_KEYS = ("snowflake", "bigquery", "redshift", "clickhouse", "file", "s3", "gs", "azure", "r2")

_POSTGRES_COLUMNS = """
select stream, attname::text as column_name, coalesce(base.typname, own.typname)::text as type_name,
    greatest(atttypmod, own.typtypmod, 4) - 4 >> 16 as digits,
    greatest(atttypmod, own.typtypmod, 4) - 4 & 65535 as scale
from (values {}) wanted(stream, relation)
join pg_attribute on attrelid = to_regclass(relation) and attnum > 0 and not attisdropped
join pg_type own on own.oid = atttypid left join pg_type base on base.oid = own.typbasetype
order by stream, attnum"""
_MARIADB_COLUMNS = """
select {} as stream, ordinal_position as place, convert(column_name, char) as column_name,
    convert(data_type, char) as type_name, cast(numeric_precision as signed) as digits,
    cast(numeric_scale as signed) as scale
from information_schema.columns where table_schema = {} and table_name = {} and extra not like '%INVISIBLE%'"""
_STORED_COLUMNS = """
select table_schema as schema_name, table_name as table_name, column_name as column_name, lower(data_type) as type_name,
    coalesce(numeric_scale, datetime_precision) as scale
from {} as listed where {}"""
_SQLITE_COLUMNS = """(
select 'main' as table_schema, t.name as table_name, c.name as column_name, c.type as data_type,
    null as numeric_scale, null as datetime_precision
from sqlite_master t join pragma_table_info(t.name) c where t.type = 'table')"""
_FOREIGN_KEYS = """
select distinct 'foreign key' as fact, table_schema as schema_name, table_name as table_name
from information_schema.table_constraints where constraint_type = 'FOREIGN KEY'"""
# Other databases speak PostgreSQL's protocol, but cannot run our blocks.
_POSTGRES_FACTS = """
select 'foreign key' as fact, nspname::text as schema_name, relname::text as table_name
from pg_constraint join pg_class on pg_class.oid = conrelid join pg_namespace on pg_namespace.oid = relnamespace
where contype = 'f'
union
select 'view', nspname::text, relname::text
from pg_depend join pg_class on pg_class.oid = refobjid join pg_namespace on pg_namespace.oid = relnamespace
where classid = 'pg_rewrite'::regclass and refclassid = 'pg_class'::regclass and relkind in ('r', 'p')
union
select 'loading', nspname::text, written.relname::text
from pg_locks writing join pg_locks reading using (pid, database)
join pg_class written on written.oid = writing.relation join pg_namespace on pg_namespace.oid = written.relnamespace
join pg_class staged on staged.oid = reading.relation and staged.oid <> written.oid
where database = (select oid from pg_database where datname = current_database())
    and writing.mode = 'RowExclusiveLock' and reading.mode = 'AccessShareLock' and staged.relkind = 'r'
    and strpos(staged.relname, '_tmp') > 0
union
select 'blocks', '', '' from pg_language where lanname = 'plpgsql' and version() like 'PostgreSQL%'
    and has_language_privilege('plpgsql', 'usage')"""


def columns_query(loads: Sequence[Load], source: Endpoint) -> str:
    """Asks for the columns of the tables that these loads read."""
    tables = [table_of(load.name) or Table(None, None, load.name) for load in loads]
    places = [(table.schema or source.schema, table.name) for table in tables]
    if source.type == "postgres":
        names = (sql.text(".".join(sql.name(part) for part in place if part)) for place in places)
        return _POSTGRES_COLUMNS.format(", ".join(f"({number}, {name})" for number, name in enumerate(names)))
    parts = (
        _MARIADB_COLUMNS.format(number, _mariadb_text(schema) if schema else "database()", _mariadb_text(name))
        for number, (schema, name) in enumerate(places)
    )
    return " union all ".join(parts) + " order by stream, place"


def columns_in(rows: Rows, loads: Sequence[Load]) -> dict[str, list[SourceColumn]]:
    """The answer to `columns_query`, by the load's name."""
    found = collections.defaultdict(list)
    for row in rows:
        size = int(row["digits"] or 0), int(row["scale"] or 0)
        found[loads[int(row["stream"])].name].append(SourceColumn(str(row["column_name"]), row["type_name"], *size))
    return dict(found)


class StoredColumn(NamedTuple):
    """A column of the target. `scale` is how many decimals it keeps of a number or a time, where it has a limit."""

    table: Table
    name: str
    type: str
    scale: int | None = None

    @property
    def is_text(self) -> bool:
        return bool(re.search("char|text$|^string$", self.type))


def stored_columns_query(tables: Iterable[Table], target: Endpoint) -> str:
    """Asks for the columns of these tables in the target. The answer can have other tables too."""
    patterns = sorted({re.sub(r"[^a-z0-9]+", "%", VARIABLE.sub("%", table.name).lower()) for table in tables})
    wanted = " or ".join(f"lower(table_name) like '{pattern}'" for pattern in patterns)
    source = _SQLITE_COLUMNS if target.type == "sqlite" else "information_schema.columns"
    return _STORED_COLUMNS.format(source, wanted if len(patterns) <= _MOST_PARTS else "1 = 1")


def stored_columns_in(rows: Rows, table: Table, kind: str) -> dict[str, StoredColumn]:
    """Those of this table, by `column_key`. With a variable such as `{YYYY}`, of every table that it could be."""
    parts = VARIABLE.split(f"{table.schema or '{any}'}.{table.name}".lower())[::2]
    pattern = re.compile(".*".join(map(re.escape, parts)))
    columns = (
        StoredColumn(
            Table(table.database, row["schema_name"] and str(row["schema_name"]), str(row["table_name"])),
            str(row["column_name"]),
            str(row["type_name"]).lower(),
            _scale(row, kind),
        )
        for row in rows
        if pattern.fullmatch(f"{row['schema_name']}.{row['table_name']}".lower())
    )
    return {column_key(column.name): column for column in columns}


def _scale(row: Mapping[str, Any], kind: str) -> int | None:
    if row["scale"] not in (None, ""):
        return int(row["scale"])
    is_whole = re.fullmatch(r"(big|small)int|integer", str(row["type_name"]))
    return 0 if is_whole and kind != "sqlite" else None  # SQLite keeps 19.99 in a column of integers


def spelled(column: StoredColumn, kind: str) -> tuple[str, str]:
    """Its table and its own name, as SQL. Without a catalog, the table is as the replication spells it."""
    parts = (sql.name(part, kind) for part in column.table if part)
    return ".".join(parts) if kind in LIST_COLUMNS else str(column.table), sql.name(column.name, kind)


def facts_query(target: Endpoint) -> str:
    return _POSTGRES_FACTS if target.type == "postgres" else _FOREIGN_KEYS


class TargetFacts:
    """The answer to `facts_query`. None when the target was not asked, or did not answer."""

    def __init__(self, rows: Rows | None) -> None:
        self._is_known = rows is not None
        self._facts = {(row["fact"], row["schema_name"] or "", row["table_name"] or "") for row in rows or ()}
        self.runs_blocks = ("blocks", "", "") in self._facts

    def has_view_on(self, table: Table | None) -> bool:
        return table is not None and ("view", table.schema, table.name) in self._facts

    def is_loading(self, table: Table | None) -> bool:
        """Whether a transaction is moving Sling's staged rows into this table."""
        return table is not None and ("loading", table.schema, table.name) in self._facts

    def why_in_order(self, loads: Iterable[Load], route: Route) -> str | None:
        """Why these tables must be written one after another, as far as the target tells."""
        target = route.target
        if target.type in _IGNORE_FOREIGN_KEYS:
            return None
        if target.type not in ENFORCE_FOREIGN_KEYS:
            return f"the target is {target.type or 'of a type that only Sling knows'}"
        if not self._is_known:
            return "the target's foreign keys could not be read"
        tied = {(schema.lower(), name.lower()) for fact, schema, name in self._facts if fact == "foreign key"}
        tied |= {("", name) for _, name in tied}
        for load in loads:
            table = load.table(route)
            if table is None or "{" in str(table) or ((table.schema or "").lower(), table.name.lower()) in tied:
                return f"{table} may have a foreign key"
        return None


def _mariadb_text(value: str) -> str:
    return sql.text(value.replace("\\", "\\\\"))
