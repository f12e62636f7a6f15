"""A workspace's connections as steps, with names that do not depend on the order of a listing."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_airbyte.api import LOG
from rivers_airbyte.assets import AssetDefFn, connection_asset, step_name
from rivers_airbyte.connection import AirbyteConnection, AirbyteStream, snake_case


def default_group(connection: AirbyteConnection) -> str | None:
    return re.sub(r"\W+", "_", connection.name.lower()).strip("_") or None


def workspace_assets(
    workspace: Sequence[AirbyteConnection],
    connection_filter: Callable[[AirbyteConnection], bool] | None,
    name_prefix: str,
    name_fn: Callable[[AirbyteConnection, AirbyteStream], str] | None,
    asset_def_fn: AssetDefFn | None,
    option_fns: Mapping[str, Callable[[AirbyteConnection], Any] | None],
    options: Mapping[str, Any],
) -> list[rs.MultiAsset]:
    if "name" in options:
        raise ValueError("Each step is named after its connection, so name= has no meaning here. Use name_prefix.")
    # Over the whole workspace, so that two calls with different filters do not make two steps of one name.
    steps = _step_names(workspace)
    chosen = [each for each in workspace if each.streams and (not connection_filter or connection_filter(each))]
    defaults = {each.connection_id: {each.output_def(stream).name for stream in each.streams} for each in chosen}
    users = collections.Counter(name for names in defaults.values() for name in names)

    def output_def(connection: AirbyteConnection, stream: AirbyteStream) -> rs.AssetDef:
        output = (asset_def_fn or AirbyteConnection.output_def)(connection, stream)
        if name_fn:
            output.name = name_fn(connection, stream)
        elif users[output.name] > 1 and output.name in defaults[connection.connection_id]:
            output.name = f"{steps[connection.connection_id].removeprefix('airbyte_')}_{output.name}"
        return output

    assets = []
    for connection in sorted(chosen, key=lambda each: steps[each.connection_id]):
        decided = {option: fn(connection) for option, fn in option_fns.items() if fn}
        own = {option: value for option, value in decided.items() if value is not None}
        name = name_prefix + steps[connection.connection_id]
        assets.append(
            connection_asset(
                connection, name=name, name_prefix=name_prefix, asset_def_fn=output_def, **{**options, **own}
            )
        )
    kit.check_names((f"a stream of {asset.name}", output) for asset in assets for output in asset.output_defs)
    if not assets:
        LOG.warning(f"None of the Airbyte workspace's {len(workspace)} connections passes the filter and has streams.")
    return assets


def _step_names(connections: Sequence[AirbyteConnection]) -> dict[str, str]:
    """Connections that share a name all get the start of their id, or the whole id if they share that too."""
    names = {each.connection_id: step_name(each) for each in connections}
    plain = dict(names)
    for length in (8, None):
        users = collections.Counter(names.values())
        names |= {key: f"{plain[key]}_{snake_case(key[:length])}" for key, name in names.items() if users[name] > 1}
    return names
