"""Keeps a lost folder from being restored with a schema that lacks tables.

dlt restores the newest schema that the destination has, but stores each only once. So after a load of a part of the
source, the whole one does not become the newest again. A merge would then not know the nested tables to clean.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from dlt.common.destination.exceptions import DestinationUndefinedEntity


def make_newest(client: Any) -> None:
    """Before a load, store the client's schema again if the newest one lacks some of its columns."""
    schema = client.schema
    with contextlib.suppress(DestinationUndefinedEntity):
        newest = client.get_stored_schema(schema.name)
        if not newest or newest.version_hash == schema.stored_version_hash:
            return
        is_lacking = _columns(schema.tables) - _columns(json.loads(newest.schema)["tables"])
        # dlt takes a schema that is stored for one whose tables exist.
        if is_lacking and client.get_stored_schema_by_hash(schema.stored_version_hash):
            client._update_schema_in_storage(schema)


def _columns(tables: Mapping[str, Any]) -> set[tuple[str, str]]:
    return {(name, column) for name, table in tables.items() for column in table["columns"]}
