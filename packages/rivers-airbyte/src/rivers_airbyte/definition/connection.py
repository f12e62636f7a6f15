"""Connections, their streams, and the tables that they write."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any

import rivers as rs
from pydantic import AliasPath, Field, model_validator

from rivers_airbyte.definition.reply import Reply

StreamKey = tuple[str | None, str]

APPENDS_ALL = "full_refresh_append"

_DATABASE_IS_SCHEMA = {"mysql", "clickhouse"}
# Airbyte has no `destinationType` for these, so they are known by their definition.
_TYPES = {"042ee9b5-eb98-4e99-a4e5-3f0d573bee66": "motherduck"}
_DEFAULT_SCHEMAS = {"postgres": "public", "duckdb": "main", "motherduck": "main"}


class AirbyteStream(Reply):
    """A stream that a connection syncs.

    Attributes:
        name: Its name in the source.
        namespace: Its namespace in the source, such as a database's schema.
        sync_mode: Such as `"incremental_append"`.
        cursor_field: The path of the field that orders its records.
        primary_key: The paths of the fields that identify a record.
    """

    name: str
    namespace: str | None = None
    sync_mode: str | None = None
    cursor_field: list[str] = []  # noqa: RUF012
    primary_key: list[list[str]] = []  # noqa: RUF012

    @property
    def key(self) -> StreamKey:
        return self.namespace or None, self.name

    @property
    def label(self) -> str:
        """`namespace.name`, or the name alone."""
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class AirbyteDestination(Reply):
    """Where a connection writes. Nothing else of the destination's configuration is kept.

    Attributes:
        destination_id: Its id.
        destination_type: Such as `"snowflake"`.
        database: Its database, catalog or project.
        default_schema: The schema of streams that the connection gives no namespace.
    """

    destination_id: str = ""
    destination_type: str = ""
    database: str | None = None
    default_schema: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_configuration(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(configuration := data.get("configuration"), dict):
            return data

        def first(*keys: str) -> str | None:
            return next((value for key in keys if isinstance(value := configuration.get(key), str) and value), None)

        kind = data.get("destinationType") or _TYPES.get(data.get("definitionId", ""), "")
        database, schema = first("database", "project_id"), first("schema")
        if kind in _DATABASE_IS_SCHEMA:
            database, schema = None, database
        elif kind == "bigquery":
            schema = (first("dataset_id") or "").rpartition(":")[2] or None
        return data | {
            "destinationType": kind,
            "database": database,
            "defaultSchema": schema or _DEFAULT_SCHEMAS.get(kind),
        }


class _Tag(Reply):
    name: str


class AirbyteConnection(Reply):
    """A connection, from `AirbyteResource.get_connection` or made by hand.

    Attributes:
        connection_id: The id in the connection's address in Airbyte's UI.
        name: Its name.
        prefix: What it puts before the name of each table.
        streams: The streams that it syncs.
        status: `"active"`, `"inactive"`, `"locked"` or `"deprecated"`.
        workspace_id: Its workspace.
        destination_id: Its destination's id.
        destination: Its destination, if that could be read.
        namespace_definition: Which schema a stream goes to: `"destination"`, `"source"` or `"custom_format"`.
        namespace_format: The schema under `"custom_format"`.
        tags: Its tags in Airbyte. Each has a `name`.
        step_suffix: Ends its step's name, if another connection of the workspace would have the same.
    """

    connection_id: str
    name: str
    prefix: str | None = None
    streams: list[AirbyteStream] = Field(default=[], validation_alias=AliasPath("configurations", "streams"))
    status: str = "active"
    workspace_id: str | None = None
    destination_id: str | None = None
    destination: AirbyteDestination | None = None
    namespace_definition: str | None = None
    namespace_format: str | None = None
    tags: list[_Tag] = []  # noqa: RUF012
    step_suffix: str = ""

    def output_def(self, stream: AirbyteStream, **fields: Any) -> rs.AssetDef:
        """The default output of a stream. `fields` go to `rivers.AssetDef`, and may replace the name.

        The name is the connection's prefix and the stream's name. Streams that share a name get their namespace
        between the two.
        """
        shared = stream.namespace and self._streams_named(stream.name) > 1
        name = f"{self.prefix or ''}{f'{stream.namespace}_' if shared else ''}{stream.name}"
        return rs.AssetDef(**{"name": name, **fields})

    def _streams_named(self, name: str) -> int:
        # Counted once for each list, since a connection can have thousands of streams.
        streams, size, counts = vars(self).get("_counted", (None, 0, {}))
        if streams is not self.streams or size != len(self.streams):
            counts = collections.Counter(stream.name for stream in self.streams)
            vars(self)["_counted"] = self.streams, len(self.streams), counts
        return int(counts.get(name, 0))


def labels(streams: Iterable[AirbyteStream]) -> str:
    return ", ".join(stream.label for stream in streams)


def check_id(connection_id: object) -> None:
    if not isinstance(connection_id, str):
        given = type(connection_id).__name__
        raise TypeError(f"connection_id must be text, such as connection.connection_id, not {given}.")


def step_name(connection: AirbyteConnection) -> str:
    return f"airbyte_{snake_case(connection.name)}{connection.step_suffix}"


def tell_apart(workspace: Sequence[AirbyteConnection]) -> None:
    """rivers merges steps of one name. All that share one get the start of their id, or all of it if that is needed."""
    for length in (8, None):
        users = collections.Counter(map(step_name, workspace))
        for connection in workspace:
            if users[step_name(connection)] > 1:
                connection.step_suffix = f"_{snake_case(connection.connection_id[:length])}"


def snake_case(name: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "_", name.lower())
