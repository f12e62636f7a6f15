"""Where a table or a folder is."""

import os
import re
from typing import Any

import rivers_integration_kit as kit

_PART = r'(?:"[^"]+"|`[^`]+`|\[[^\]]+\]|[^."`\[\]]+)'
_TABLE = re.compile(rf"{_PART}(\.{_PART}){{0,2}}")


def table_metadata(target: str, *, database: str | None = None) -> dict[str, str]:
    """The `table/*` keys for an asset's `metadata=`. dbt sources find their loader by them.

    Args:
        target: As a `DBWriter` takes it: `table`, `schema.table` or `database.schema.table`. Parts may be quoted.
        database: The connection's database, when the target does not name one.
    """
    if not _TABLE.fullmatch(target):
        raise ValueError(f"{target!r} is not of the form table, schema.table or database.schema.table.")
    named_database, schema, name = _parts(target)
    doubt = {} if schema else {"table/unknown": f'Name its schema, as in table_metadata("raw.{target}").'}
    return kit.TableAddress(name, schema, named_database or database).metadata() | doubt


def table_address(connection: Any, table: str) -> kit.TableAddress:
    """The address under which every plugin locks that table."""
    engine, _, server = connection.instance_url.partition("://")
    # A topic or a collection may have any name.
    database, schema, name = _parts(table) if _TABLE.fullmatch(table) else ("", "", table)
    database = database or getattr(connection, "database", None) or server.partition("/")[2]
    host, port = getattr(connection, "host", None) or server, getattr(connection, "port", None)
    return kit.TableAddress(name, schema, database, engine, str(host), port)


def table_label(connection: Any, table: str) -> str:
    """`host:port/database/schema.table` as the user spelled it. Marks store it, so its form must not change."""
    return f"{connection.instance_url.partition('://')[2] or connection.instance_url}/{table}".replace('"', "")


def folder_address(connection: Any, path: "os.PathLike[str]") -> str:
    """The name under which a folder is locked. No connection means the local file system."""
    local = connection is None or type(connection).__name__ == "SparkLocalFS"
    return os.path.realpath(path) if local else f"{connection.instance_url}/{os.fspath(path).lstrip('/')}"


def is_within(address: str, folder: str) -> bool:
    return f"{address}/".startswith(f"{folder.rstrip('/')}/")


def _parts(table: str) -> list[str]:
    return ["", "", *(part.strip('"`[]') for part in re.findall(_PART, table))][-3:]
