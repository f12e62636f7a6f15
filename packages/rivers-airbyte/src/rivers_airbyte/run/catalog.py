"""Asks Airbyte which fields each stream syncs."""

from typing import Any

from pydantic import AliasPath, Field

import rivers_integration_kit as kit
from rivers_airbyte.definition.columns import columns_of
from rivers_airbyte.definition.connection import AirbyteStream, StreamKey
from rivers_airbyte.definition.reply import Reply
from rivers_airbyte.run.api import Api


class _Field(Reply):
    field_path: list[str] = []  # noqa: RUF012


class _Entry(Reply):
    stream: AirbyteStream
    properties: dict[str, Any] = Field({}, validation_alias=AliasPath("stream", "jsonSchema", "properties"))
    selecting: bool | None = Field(False, validation_alias=AliasPath("config", "fieldSelectionEnabled"))
    selected: list[_Field] | None = Field(None, validation_alias=AliasPath("config", "selectedFields"))


class _Catalog(Reply):
    streams: list[_Entry] = Field(validation_alias=AliasPath("syncCatalog", "streams"))


def fetch_columns(api: Api, connection_id: str) -> dict[StreamKey, list[kit.Column]] | None:
    """The columns that each stream syncs, or None without the configuration API."""
    if not (catalog := api.detail("connections/get", _Catalog, connectionId=connection_id)):
        return None
    found = {}
    for entry in catalog.streams:
        selected = {name for field in entry.selected or () for name in field.field_path[:1]}
        columns = columns_of(entry.properties)
        found[entry.stream.key] = [column for column in columns if not entry.selecting or column.name in selected]
    return found
