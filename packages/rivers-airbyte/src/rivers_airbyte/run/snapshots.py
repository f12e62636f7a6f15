"""Connections at load time: from Airbyte, from the main process, or from a saved file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteDestination, tell_apart
from rivers_airbyte.definition.reply import Reply
from rivers_airbyte.errors import AirbyteError, RequestFailed
from rivers_airbyte.run.api import LOG, Api, segment
from rivers_airbyte.run.run import fetch_connection
from rivers_airbyte.run.server import Settings, server_of
from rivers_airbyte.run.worker_cache import fetch_once

_NO_DESTINATION = "Outputs may lack table/schema, because Airbyte did not show their destination: %s"

# By server, connection id and name. One listing serves all the calls of `load_connection` that it covers.
_step_suffixes: dict[tuple[str, str, str], str] = {}


class Snapshot(Reply):
    version: Literal[1]
    workspace_id: str | None
    connections: list[AirbyteConnection]


def load_connection(api: Api, connection_id: str) -> AirbyteConnection:
    connection = fetch_connection(api, connection_id)
    if connection.destination_id:
        with _unless_refused(_NO_DESTINATION):
            path = f"destinations/{segment(connection.destination_id)}"
            connection.destination = api.call("GET", path, AirbyteDestination)
    key = (api.server.api_url, connection.connection_id, connection.name)
    if key not in _step_suffixes:
        with _unless_refused("Connections that share a name need a name=, because Airbyte did not list them: %s"):
            tell_apart(workspace := _list_connections(api, connection.workspace_id))
            _step_suffixes.update({(key[0], each.connection_id, each.name): each.step_suffix for each in workspace})
    connection.step_suffix = _step_suffixes.get(key, "")
    return connection


def load_connections(
    settings: Settings, workspace_id: str | None, snapshot: Path | None, refresh: bool
) -> list[AirbyteConnection]:
    if snapshot and not refresh and snapshot.exists():
        return _read(snapshot, workspace_id).connections
    masker = kit.Masker()
    server = server_of(settings, masker)

    def fetch() -> str:
        try:
            with Api(server, masker) as api:
                text = _dump(_fetch(api, workspace_id))
        except RequestFailed as error:
            if not (error.transient and snapshot and snapshot.exists()):
                advice = "\nWith snapshot=, a saved copy serves while Airbyte is down." if not snapshot else ""
                advice = advice or f"\nThere is no snapshot at {snapshot} yet."
                raise AirbyteError(f"Cannot load the Airbyte workspace. {error}{advice * error.transient}") from None
            LOG.warning(f"Using the snapshot {snapshot}, because Airbyte does not answer: {error}")
            return _dump(_read(snapshot, workspace_id))
        if snapshot:
            _save(snapshot, text)
        return text

    key = (server.api_url, server.client_id, server.username, workspace_id)
    return Snapshot.model_validate_json(fetch_once(key, fetch)).connections


@contextlib.contextmanager
def _unless_refused(warning: str) -> Iterator[None]:
    try:
        yield
    except RequestFailed as error:
        if error.transient:  # names and lineage must not come and go with the network
            raise
        LOG.warning(warning, error)


def _list_connections(api: Api, workspace_id: str | None) -> list[AirbyteConnection]:
    listed = api.every("connections", AirbyteConnection, lambda each: each.connection_id, workspace_id)
    return [listed[key] for key in sorted(listed) if listed[key].status != "deprecated"]


def _fetch(api: Api, workspace_id: str | None) -> Snapshot:
    connections = _list_connections(api, workspace_id)
    workspaces = sorted({connection.workspace_id for connection in connections if connection.workspace_id})
    if len(workspaces) > 1:
        raise AirbyteError(f"There are several Airbyte workspaces. Give one as workspace_id: {', '.join(workspaces)}")
    destinations = {}
    with _unless_refused(_NO_DESTINATION):
        destinations = api.every("destinations", AirbyteDestination, lambda each: each.destination_id, workspace_id)
    for connection in connections:
        connection.destination = destinations.get(connection.destination_id or "")
        connection.streams.sort(key=lambda stream: stream.label)
    return Snapshot(version=1, workspace_id=workspace_id or next(iter(workspaces), None), connections=connections)


def _dump(snapshot: Snapshot) -> str:
    return snapshot.model_dump_json(indent=1, exclude_defaults=True) + "\n"


def _save(path: Path, text: str) -> None:
    try:
        # Writing the same text again would wake whatever watches the project's files.
        if not path.exists() or path.read_text("utf-8", "replace") != text:
            with kit.replacing(path) as draft:
                draft.write_text(text, "utf-8")
    except OSError as error:
        LOG.warning(f"Cannot save the snapshot of the Airbyte workspace: {error}")


def _read(path: Path, workspace_id: str | None) -> Snapshot:
    try:
        snapshot = Snapshot.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, ValidationError) as error:
        raise AirbyteError(
            f"{path} is not a workspace snapshot in UTF-8 that this version can read. Delete it, and load the "
            f"workspace while Airbyte is up.\n{error}"
        ) from None
    if workspace_id and snapshot.workspace_id != workspace_id:
        raise AirbyteError(f"{path} is a snapshot of the workspace {snapshot.workspace_id}, not of {workspace_id}.")
    return snapshot
