"""What needs no request at load time: declared tables, and a task."""

from collections.abc import Iterable
from typing import Any, TypedDict, Unpack

import rivers as rs

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import (
    AirbyteConnection,
    AirbyteDestination,
    AirbyteStream,
    check_id,
    snake_case,
    step_name,
)
from rivers_airbyte.definition.outputs import AssetDefFn, listed
from rivers_airbyte.definition.step import ConnectionOptions, connection_asset
from rivers_airbyte.results.events import AirbyteJob


class TaskOptions(TypedDict, total=False):
    """The options of `rivers.Task`."""

    tags: list[str] | None
    partitions_def: rs.PartitionsDefinition | str | None
    partition_mapping: dict[str | rs.AssetDef, rs.PartitionMapping] | None
    io_handler: Any
    retry: rs.RetryPolicy | str | None


def table_assets(
    connection_id: str,
    tables: Iterable[str | AirbyteStream],
    *,
    database: str | None = None,
    schema: str | None = None,
    name: str | None = None,
    asset_def_fn: AssetDefFn | None = None,
    resource_key: str = "airbyte",
    **options: Unpack[ConnectionOptions],
) -> rs.MultiAsset:
    """Declare a connection's tables as one step, without asking Airbyte. A run checks them against its streams.

    Args:
        connection_id: The connection.
        tables: The names of its tables in the destination, with the connection's prefix. Use an `AirbyteStream` where
            two streams have one name.
        database: The destination's database, for `table/database`.
        schema: The destination's schema, for `table/schema`.
        name: The step's name. The default comes from the id and the tables.
        asset_def_fn: Makes a table's output.
        resource_key: The name of the `AirbyteResource` in the repository.
        options: Those of `connection_assets`, such as `deps`, `columns` and `normalization_tables`.
    """
    check_id(connection_id)
    streams = [AirbyteStream(name=table) if isinstance(table, str) else table for table in listed(tables)]
    destination = AirbyteDestination(database=database, default_schema=schema)
    connection = AirbyteConnection(
        connection_id=connection_id, name=connection_id, streams=streams, destination=destination
    )
    # The tables of one connection may be declared in several steps.
    version = kit.code_version([stream.key for stream in streams], options.get("name_prefix"))
    name = name or f"{step_name(connection)}_{version[:6]}"
    return connection_asset(connection, name=name, asset_def_fn=asset_def_fn, resource_key=resource_key, **options)


def sync_task(
    connection_id: str,
    *,
    name: str | None = None,
    resource_key: str = "airbyte",
    after: Iterable[str] = (),
    poll_interval: float | None = None,
    poll_timeout: float | None = None,
    timeout: float | None = None,
    **options: Unpack[TaskOptions],
) -> rs.Task:
    """A task that syncs a connection and returns its `AirbyteJob`.

    Args:
        connection_id: The connection.
        name: The task's name. The default is `airbyte_sync_` and the id.
        resource_key: The name of the `AirbyteResource` in the repository.
        after: The names of tasks that must finish first.
        poll_interval: Replaces the resource's.
        poll_timeout: Replaces the resource's.
        timeout: Replaces the resource's.
        options: Go to `rivers.Task`.
    """
    check_id(connection_id)
    given = {"poll_interval": poll_interval, "poll_timeout": poll_timeout, "timeout": timeout}
    changes = {field: value for field, value in given.items() if value is not None}

    async def body(context: Any, resource: Any, *earlier: Any) -> AirbyteJob:
        job: AirbyteJob = await resource.model_copy(update=changes).async_sync(connection_id, log=context.log)
        return job

    task = kit.taking(body, resource_key, *listed(after), context=rs.TaskExecutionContext)
    return rs.Task(task, name=name or f"airbyte_sync_{snake_case(connection_id)}", **options)
