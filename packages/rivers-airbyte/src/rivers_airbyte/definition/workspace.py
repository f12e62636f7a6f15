"""The names of a workspace's groups and outputs. They do not depend on the order of a listing."""

import collections
import re
from collections.abc import Callable, Sequence

import rivers as rs

from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteStream, step_name
from rivers_airbyte.definition.outputs import AssetDefFn, output_of


def default_group(connection: AirbyteConnection) -> str | None:
    return re.sub(r"\W+", "_", connection.name.lower()).strip("_") or None


def distinct_outputs(
    chosen: Sequence[AirbyteConnection],
    name_fn: Callable[[AirbyteConnection, AirbyteStream], str] | None,
    asset_def_fn: AssetDefFn | None,
) -> AssetDefFn:
    """An `asset_def_fn` that puts the connection's name before an output name that two connections share."""
    defaults = {each.connection_id: {each.output_def(stream).name for stream in each.streams} for each in chosen}
    users = collections.Counter(name for names in defaults.values() for name in names)

    def output_def(connection: AirbyteConnection, stream: AirbyteStream) -> rs.AssetDef:
        output = output_of(asset_def_fn, connection, stream)
        if name_fn:
            output.name = name_fn(connection, stream)
        elif users[output.name] > 1 and output.name in defaults[connection.connection_id]:
            output.name = f"{step_name(connection).removeprefix('airbyte_')}_{output.name}"
        return output

    return output_def
