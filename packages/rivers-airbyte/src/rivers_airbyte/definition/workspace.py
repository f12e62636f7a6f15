"""A workspace's connections as steps, with names that do not depend on the order of a listing."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_airbyte.assets import AssetDefFn, connection_asset
from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteStream, step_name, tell_apart
from rivers_airbyte.run.api import LOG


def default_group(connection: AirbyteConnection) -> str | None:
    return re.sub(r"\W+", "_", connection.name.lower()).strip("_") or None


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
    defaults = {each.connection_id: {each.output_def(stream).name for stream in each.streams} for each in chosen}
    users = collections.Counter(name for names in defaults.values() for name in names)

    def output_def(connection: AirbyteConnection, stream: AirbyteStream) -> rs.AssetDef:
        output = (asset_def_fn or AirbyteConnection.output_def)(connection, stream)
        if name_fn:
            output.name = name_fn(connection, stream)
        elif users[output.name] > 1 and output.name in defaults[connection.connection_id]:
            output.name = f"{step_name(connection).removeprefix('airbyte_')}_{output.name}"
        return output

    assets = []
    for connection in sorted(chosen, key=step_name):
        decided = {option: fn(connection) for option, fn in option_fns.items() if fn}
        own = {option: value for option, value in decided.items() if value is not None}
        assets.append(connection_asset(connection, name_prefix=name_prefix, asset_def_fn=output_def, **options | own))
    kit.check_names((f"a stream of {asset.name}", output) for asset in assets for output in asset.output_defs)
    if not assets:
        LOG.warning(f"None of the Airbyte workspace's {len(workspace)} connections passes the filter and has streams.")
    return assets
