"""The one address of a table, for locks, for `table/*` metadata and for matching sources to their loaders."""

import ipaddress
from dataclasses import dataclass

_ENGINES = {"postgresql": "postgres", "mariadb": "mysql", "mssql": "sqlserver", "motherduck": "duckdb"}
_PORTS = {"postgres": 5432, "greenplum": 5432, "redshift": 5439, "mysql": 3306, "sqlserver": 1433, "oracle": 1521}
_SCHEMAS = {"postgres": "public", "greenplum": "public", "redshift": "public", "sqlserver": "dbo", "duckdb": "main"}
# Here a schema is a database, and a connection's own database is only the default one.
_TWO_LEVELS = ("mysql", "clickhouse", "starrocks")


@dataclass(frozen=True)
class TableAddress:
    """Where a table is. Give what you know, without quotes, and as the user spelled it.

    Attributes:
        name: The table's own name.
        schema: Its schema.
        database: Its database, or the connection's.
        engine: The kind of database, such as `postgres` or `duckdb`. It gives the default port and schema.
        host: The server, or what stands for it, such as an account or a file.
        port: The server's port.
    """

    name: str
    schema: str | None = None
    database: str | None = None
    engine: str | None = None
    host: str | None = None
    port: int | str | None = None

    def metadata(self, *, duckdb: bool | None = None) -> dict[str, str]:
        """The keys for an output's definition. `duckdb` adds those of `DuckDBIOHandler`, whatever the engine."""
        keys = {"table/database": self.database, "table/schema": self.schema, "table/name": self.name}
        if self._engine == "duckdb" if duckdb is None else duckdb:
            keys |= {"duckdb/schema": self.schema, "duckdb/table": self.name}
        return {key: value for key, value in keys.items() if value}

    def __str__(self) -> str:
        """`host:port/database/schema.table`, which is the same for every spelling of one table."""
        engine = self._engine
        if engine in _TWO_LEVELS:
            database, schema = "", self.schema or self.database
        else:
            database, schema = self.database or "", self.schema or _SCHEMAS.get(engine)
        server = _host(self.host or "", engine), self.port or _PORTS.get(engine, "")
        return "{}:{}/{}/{}.{}".format(*server, database, schema or "", self.name).casefold()

    @property
    def _engine(self) -> str:
        name = (self.engine or "").lower().partition("+")[0]
        return _ENGINES.get(name, name)


def table_metadata(
    schema: str | None, name: str, *, database: str | None = None, duckdb: bool = False
) -> dict[str, str]:
    """Short for `TableAddress(name, schema, database).metadata()`."""
    return TableAddress(name, schema, database).metadata(duckdb=duckdb)


def _host(host: str, engine: str) -> str:
    host = host.strip("[]").rstrip(".").lower()
    try:
        is_local = ipaddress.ip_address(host).is_loopback
    except ValueError:  # a server's Unix socket, and no host at all, are on this machine too
        is_local = host == "localhost" or (engine in _PORTS and host[:1] in ("", "/"))
    return "127.0.0.1" if is_local else host or engine
