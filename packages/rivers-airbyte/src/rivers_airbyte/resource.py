"""The resource: everything that talks to an Airbyte server starts here."""

import contextlib
import logging
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

import rivers as rs

import rivers_integration_kit as kit
from rivers_airbyte.definition import step, workspace
from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteStream, check_id
from rivers_airbyte.definition.outputs import MEMORY_KEY, AssetDefFn
from rivers_airbyte.doctor import check_server
from rivers_airbyte.results.events import AirbyteJob
from rivers_airbyte.run import run
from rivers_airbyte.run.api import LOG, Api
from rivers_airbyte.run.server import Settings, server_of
from rivers_airbyte.run.snapshots import load_connection, load_connections


class AirbyteResource(Settings):
    """Airbyte Cloud, or a self-hosted Airbyte. Each field is also read from `AIRBYTE_<FIELD>`.

    Text fields take `${VAR}` references.

    Attributes:
        api_url: The public API. The default is Airbyte Cloud's; a self-hosted one ends in `/api/public/v1`.
        configuration_api_url: The API that has counts, schemas, logs and failure reasons. Left alone, it follows a
            self-hosted `api_url`, so that your login never goes to Airbyte Cloud. `""` goes without it.
        host: A self-hosted Airbyte's host, in place of the two addresses. An `api_url` on another host or port is
            refused.
        port: Its port.
        use_https: Whether `host` speaks HTTPS.
        client_id: The id of an application in Airbyte.
        client_secret: That application's secret.
        username: The user, for basic authentication.
        password: That user's password.
        headers: Sent with every request. Their values are secrets.
        proxy: The URL of a proxy. The default comes from `HTTPS_PROXY` and its relatives.
        ca_bundle: A PEM file of the authorities to trust, in place of the system's.
        client_certificate: A PEM file with a certificate and its key, for mutual TLS.
        verify_tls: False accepts any certificate.
        request_timeout: Seconds that a request may go unanswered.
        request_max_retries: Further tries after a network error, a 408, a 429 or a 5xx.
        request_retry_delay: Seconds between tries, unless `Retry-After` asks for more, up to ten minutes.
        timeout: Seconds that a sync may take in all, with the requests before its job. None is no limit. A request that
            is under way is not interrupted.
        poll_interval: The most seconds between two looks at a job. The first looks come sooner.
        poll_timeout: Seconds to wait for a job. None is no limit.
        outage_timeout: Seconds that Airbyte may stay unreachable while a job runs. None is no limit.
        cancel_on_interrupt: Cancel our job after a timeout, on Ctrl-C, and when the process is killed.
        forward_logs: Copy the job's log into the step's.
    """

    def check(self) -> list[kit.Finding]:
        """Try both APIs with the login, and report on each. It starts nothing, and a failure does not raise."""
        with self._api() as api:
            return list(check_server(api))

    def get_connection(self, connection_id: str) -> AirbyteConnection:
        """Fetch a connection, with its enabled streams and its destination."""
        check_id(connection_id)
        with self._api() as api:
            return load_connection(api, connection_id)

    def sync(self, connection_id: str, *, log: logging.Logger | None = None) -> AirbyteJob:
        """Sync a connection, or wait for the sync that it is already running.

        Args:
            connection_id: The connection.
            log: Gets the job's progress and log, such as `context.log`.

        Returns:
            The job, which succeeded.

        Raises:
            AirbyteError: The job did not start or succeed. After a timeout, it is an `AirbyteTimeout`.
        """
        check_id(connection_id)
        with self._api(log, self.timeout) as api:
            return run.sync_connection(api, self, connection_id)

    async def async_sync(self, connection_id: str, *, log: logging.Logger | None = None) -> AirbyteJob:
        """`sync`, without blocking the event loop. Cancelling the task counts as an interrupt."""

        def once() -> Generator[AirbyteJob, None, None]:
            yield self.sync(connection_id, log=log)

        async with contextlib.aclosing(aiter(kit.Iteration(once()))) as jobs:  # type: ignore[type-var]
            return await anext(jobs)

    def sync_outputs(self, context: kit.Context) -> kit.Iteration[kit.Result]:
        """In a body under `connection_assets`, sync the connection and give a result for each selected output.

        Use it with `yield from` or `async for`.
        """
        definition = (kit.memory_of(context) or {}).get(MEMORY_KEY)
        if not definition:
            raise TypeError("sync_outputs() needs the context of a step made by connection_assets(). Else use sync().")
        return kit.Iteration(run.Run(self, context, definition).results())

    def connection_asset(
        self,
        connection: AirbyteConnection,
        *,
        name: str | None = None,
        asset_def_fn: AssetDefFn | None = None,
        resource_key: str = "airbyte",
        **options: Unpack[step.ConnectionOptions],
    ) -> rs.MultiAsset:
        """A step that syncs the connection, with an output for each stream.

        Args:
            connection: From `get_connection`, or made by hand.
            name: The step's name. The default is `airbyte_` and the connection's name in snake case.
            asset_def_fn: Makes a stream's output. The default is `AirbyteConnection.output_def`.
            resource_key: A run uses the repository's resource of this name, not this instance.
            options: Those of `connection_assets`.
        """
        return step.connection_asset(
            connection, name=name, asset_def_fn=asset_def_fn, resource_key=resource_key, **options
        )

    def workspace_assets(
        self,
        workspace_id: str | None = None,
        *,
        connection_filter: Callable[[AirbyteConnection], bool] | None = None,
        name_prefix: str = "",
        name_fn: Callable[[AirbyteConnection, AirbyteStream], str] | None = None,
        asset_def_fn: AssetDefFn | None = None,
        group_fn: Callable[[AirbyteConnection], str | None] | None = workspace.default_group,
        io_handler_fn: Callable[[AirbyteConnection], Any] | None = None,
        automation_condition_fn: Callable[[AirbyteConnection], rs.AutomationCondition | None] | None = None,
        normalization_tables_fn: Callable[[AirbyteConnection], Mapping[str, Iterable[str]] | None] | None = None,
        snapshot: str | Path | None = None,
        refresh: bool = True,
        resource_key: str = "airbyte",
        **options: Unpack[step.Options],
    ) -> list[rs.MultiAsset]:
        """A step for each connection of a workspace that has streams.

        Args:
            workspace_id: Needed when the login sees connections in several workspaces.
            connection_filter: Keeps the connections for which it is true. Those without streams are always left out.
                An inactive one is not, and its step fails.
            name_prefix: Goes before the name of each step and output.
            name_fn: Names a stream's output.
            asset_def_fn: Makes a stream's output, as in `connection_asset`.
            group_fn: Gives a connection's group. The default is its name in snake case, and None gives no group.
            io_handler_fn: Gives the IO handler, or its name, through which other assets read a connection's tables.
            automation_condition_fn: Gives a connection's automation condition.
            normalization_tables_fn: Gives a connection's `normalization_tables`.
            snapshot: A JSON file in which each load saves the workspace. It serves when Airbyte cannot be reached.
            refresh: False uses the snapshot, if it exists, without asking Airbyte.
            resource_key: A run uses the repository's resource of this name, not this instance.
            options: Those of `connection_asset`, for every step. A callback that returns None leaves them in force.

        Raises:
            AirbyteError: The workspace cannot be loaded.
        """
        connections = load_connections(self, workspace_id, Path(snapshot) if snapshot else None, refresh)
        option_fns = {
            "group": None if "group" in options and group_fn is workspace.default_group else group_fn,
            "io_handler": io_handler_fn,
            "automation_condition": automation_condition_fn,
            "normalization_tables": normalization_tables_fn,
        }
        return step.workspace_assets(
            connections,
            connection_filter,
            name_prefix,
            name_fn,
            asset_def_fn,
            option_fns,
            {"resource_key": resource_key, **options},
        )

    def _api(self, log: logging.Logger | None = None, timeout: float | None = None) -> Api:
        masker = kit.Masker()
        return Api(server_of(self, masker), masker, log or LOG, timeout=timeout)
