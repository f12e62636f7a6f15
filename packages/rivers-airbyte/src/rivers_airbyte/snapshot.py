"""A workspace's connections: from Airbyte, from the main process, or from a saved file."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

import rivers_integration_kit as kit
from rivers_airbyte.api import LOG, Api, Reply
from rivers_airbyte.connection import AirbyteConnection, AirbyteDestination
from rivers_airbyte.errors import AirbyteError, RequestFailed
from rivers_airbyte.server import Settings, server_of
from rivers_airbyte.workers import fetch_once, write_whole

NO_DESTINATION = "Outputs may lack table/schema, because Airbyte did not show their destination: %s"


class Snapshot(Reply):
    version: Literal[1]
    workspace_id: str | None
    connections: list[AirbyteConnection]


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


def _fetch(api: Api, workspace_id: str | None) -> Snapshot:
    where = {"workspaceIds": workspace_id} if workspace_id else {}
    listed = api.every("connections", AirbyteConnection, lambda each: each.connection_id, **where)
    connections = [listed[key] for key in sorted(listed) if listed[key].status != "deprecated"]
    workspaces = sorted({connection.workspace_id for connection in connections if connection.workspace_id})
    if len(workspaces) > 1:
        raise AirbyteError(f"There are several Airbyte workspaces. Give one as workspace_id: {', '.join(workspaces)}")
    try:
        destinations = api.every("destinations", AirbyteDestination, lambda each: each.destination_id, **where)
    except RequestFailed as error:
        if error.transient:  # lineage must not come and go with the network
            raise
        LOG.warning(NO_DESTINATION, error)
        destinations = {}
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
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, text)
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
