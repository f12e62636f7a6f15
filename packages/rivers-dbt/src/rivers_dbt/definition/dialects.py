"""The SQL dialect of each dbt adapter, by sqlglot's name for it."""

_SAME_NAME = (
    "athena",
    "bigquery",
    "clickhouse",
    "databricks",
    "doris",
    "dremio",
    "duckdb",
    "exasol",
    "fabric",
    "hive",
    "materialize",
    "mysql",
    "oracle",
    "postgres",
    "presto",
    "redshift",
    "risingwave",
    "singlestore",
    "snowflake",
    "spark",
    "sqlite",
    "starrocks",
    "teradata",
    "trino",
)
_DIALECTS = {name: name for name in _SAME_NAME} | {
    "alloydb": "postgres",
    "fabricspark": "spark",
    "glue": "spark",
    "greenplum": "postgres",
    "mariadb": "mysql",
    "sqlserver": "tsql",
    "synapse": "tsql",
    "tidb": "mysql",
    "timescaledb": "postgres",
}


def dialect_of(adapter_type: str) -> str | None:
    """None if sqlglot does not know this warehouse's SQL. `adapter_type` is the `type` of a profile's target."""
    return _DIALECTS.get(adapter_type)
