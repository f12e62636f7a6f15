"""Airbyte connections and connectors as rivers assets. Also importable as `rivers.integrations.airbyte`."""

from rivers_airbyte.assets import sync_task, table_assets
from rivers_airbyte.connectors.discovery import connector_source
from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteDestination, AirbyteStream
from rivers_airbyte.definition.step import connection_assets
from rivers_airbyte.doctor import doctor
from rivers_airbyte.errors import AirbyteError, AirbyteTimeout
from rivers_airbyte.resource import AirbyteResource
from rivers_airbyte.results.events import AirbyteJob

__all__ = [
    "AirbyteConnection",
    "AirbyteDestination",
    "AirbyteError",
    "AirbyteJob",
    "AirbyteResource",
    "AirbyteStream",
    "AirbyteTimeout",
    "connection_assets",
    "connector_source",
    "doctor",
    "sync_task",
    "table_assets",
]
