"""When a command that several steps share breaks off, decides which of them get another one."""

import enum
from collections.abc import Mapping

from rivers_dbt.definition.step import Output


class Standing(enum.Enum):
    """How far dbt had come with an output."""

    WAITING = enum.auto()
    RUNNING = enum.auto()  # it, or a test of it
    BUILT = enum.auto()
    SETTLED = enum.auto()


def regroup(outputs: Mapping[str, Output], standings: Mapping[str, Standing], *, refused: bool) -> list[list[str]]:
    """Groups of outputs to build again. Each is smaller than the command's, so this comes to an end.

    Whatever was running at a crash or a timeout may be its cause, and goes alone. An error before the first node may be
    a schema that cannot be created, so then each schema goes alone.
    """
    repeatable = {
        name: standing
        for name, standing in standings.items()
        if standing is Standing.WAITING or (standing is not Standing.SETTLED and not outputs[name].appends)
    }
    if set(standings.values()) == {Standing.WAITING}:
        schemas: dict[object, list[str]] = {}
        for name in standings if refused else ():
            schemas.setdefault((outputs[name].table.database, outputs[name].table.schema), []).append(name)
        groups = list(schemas.values())
    else:
        others = [name for name, standing in repeatable.items() if standing is not Standing.RUNNING]
        groups = [others, *([name] for name, standing in repeatable.items() if standing is Standing.RUNNING)]
    return [group for group in groups if 0 < len(group) < len(outputs)]
