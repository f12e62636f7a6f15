"""Builds the step of a connection, and those of a workspace."""

import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import rivers as rs

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import (
    AirbyteConnection,
    AirbyteStream,
    step_name,
    tell_apart,
)
from rivers_airbyte.definition.outputs import MEMORY_KEY, AssetDefFn, Columns, Definition, define_outputs, listed
from rivers_airbyte.definition.workspace import distinct_outputs

LOG = logging.getLogger("rivers.integrations.airbyte")

CLEAR = kit.Action("clear", "Empty the stream's table. The next sync reads it from its start.", effect="clears")

Upstream = str | rs.Asset | rs.DepDef


class Options(kit.StepOptions, total=False):
    """The options of a step. Its `deps` also take names and assets."""

    deps: Upstream | Sequence[Upstream]  # type: ignore[misc]


class ConnectionOptions(Options, total=False):
    """With those that `connection_assets` describes."""

    name_prefix: str
    normalization_tables: Mapping[str, Iterable[str]] | None
    columns: Mapping[str, Columns] | None


def connection_assets(
    connection: AirbyteConnection,
    *,
    name: str | None = None,
    asset_def_fn: AssetDefFn | None = None,
    name_prefix: str = "",
    normalization_tables: Mapping[str, Iterable[str]] | None = None,
    columns: Mapping[str, Columns] | None = None,
    **options: Unpack[Options],
) -> Callable[[Callable[..., Any]], rs.MultiAsset]:
    """A decorator that makes a step of your own body, which yields from `AirbyteResource.sync_outputs(context)`.

    Args:
        connection: The connection. Each of its streams becomes an output.
        name: The step's name. The default is `airbyte_` and the connection's name in snake case.
        asset_def_fn: Makes a stream's output. The default is `AirbyteConnection.output_def`.
        name_prefix: Goes before the name of each output.
        normalization_tables: For a stream, the tables that Airbyte derives from it. Each becomes an output too.
        columns: For a stream or a derived table, its `rivers/schema`: a JSON schema, a dict of column names to SQL
            types, or a list of the kit's `Column`.
        options: `gate`, `retry`, and those of `rivers.Asset.from_multi`. `deps` also takes names and assets.

    Raises:
        ValueError: There is no stream, two outputs have one name, or an option names an unknown stream.
    """
    if not isinstance(connection, AirbyteConnection):
        raise TypeError("This takes an AirbyteConnection. Fetch one with get_connection(id), or use table_assets(id).")
    if not connection.streams:
        raise ValueError(f"The Airbyte connection {connection.name!r} has no enabled streams.")
    outputs = define_outputs(connection, asset_def_fn, name_prefix, normalization_tables or {}, columns or {})
    deps = [dep for upstream in listed(options.get("deps")) for dep in _deps(upstream)]
    step_options: Any = {"kinds": ["airbyte"], **options, "deps": deps}
    has_deps = bool(deps) or any(output.deps for output, _ in outputs)
    definition = Definition(connection, {output.name or "": table for output, table in outputs}, has_deps)
    # Airbyte would also empty the derived tables, whose outputs rivers would still show as fresh.
    derived = {table.stream.key for table in definition.tables.values() if table.derived}
    return functools.partial(
        kit.multi_asset,
        outputs=[output for output, _ in outputs],
        name=name or name_prefix + step_name(connection),
        memory={MEMORY_KEY: definition},
        offers=lambda output: [] if definition.tables[output].stream.key in derived else [CLEAR],
        **step_options,
    )


def connection_asset(connection: AirbyteConnection, *, resource_key: str = "airbyte", **options: Any) -> rs.MultiAsset:
    # Async, so that the wait holds no worker.
    async def body(context: kit.Context, resource: Any) -> AsyncIterator[kit.Result]:
        async for result in resource.sync_outputs(context):
            yield result

    return connection_assets(connection, **options)(kit.taking(body, resource_key))


def workspace_assets(
    workspace: Sequence[AirbyteConnection],
    connection_filter: Callable[[AirbyteConnection], bool] | None,
    name_prefix: str,
    name_fn: Callable[[AirbyteConnection, AirbyteStream], str] | None,
    asset_def_fn: AssetDefFn | None,
    option_fns: Mapping[str, Callable[[AirbyteConnection], Any] | None],
    options: dict[str, Any],
) -> list[rs.MultiAsset]:
    if "name" in options:
        raise ValueError("Each step is named after its connection, so name= has no meaning here. Use name_prefix.")
    # Over the whole workspace, so that two calls with different filters do not make two steps of one name.
    tell_apart(workspace)
    chosen = [each for each in workspace if each.streams and (not connection_filter or connection_filter(each))]
    output_def = distinct_outputs(chosen, name_fn, asset_def_fn)
    assets = []
    for connection in sorted(chosen, key=step_name):
        decided = {option: fn(connection) for option, fn in option_fns.items() if fn}
        own = {option: value for option, value in decided.items() if value is not None}
        assets.append(connection_asset(connection, name_prefix=name_prefix, asset_def_fn=output_def, **options | own))
    kit.check_names((f"a stream of {asset.name}", output) for asset in assets for output in asset.output_defs)
    if not assets:
        LOG.warning(f"None of the Airbyte workspace's {len(workspace)} connections passes the filter and has streams.")
    return assets


def _deps(upstream: Any) -> list[Any]:
    if isinstance(upstream, rs.MultiAsset):
        return [rs.AssetDef.dep(output.name or "") for output in upstream.output_defs]
    if isinstance(upstream, str | rs.Asset):
        return [rs.AssetDef.dep(upstream if isinstance(upstream, str) else upstream.name)]
    return [upstream]
