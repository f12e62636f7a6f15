"""Matches a step's outputs to the streams that the connection syncs now."""

import collections
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteStream
from rivers_airbyte.definition.tables import unaccented

MEMORY_KEY = "airbyte"
RELOAD = "Reload the code location."


@dataclass(frozen=True)
class OutputTable:
    """What an output stands for: a stream's table, or one that normalization derives from it."""

    stream: AirbyteStream
    derived: bool = False
    columns: Sequence[kit.Column] = ()


@dataclass(frozen=True)
class Definition:
    """The connection as it was when the step was defined, and the target of each output."""

    connection: AirbyteConnection
    targets: Mapping[str, OutputTable]


@dataclass
class Plan:
    """For each selected output, the stream that writes it or the reason why none will."""

    streams: dict[str, AirbyteStream] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)


def plan(definition: Definition, selection: Iterable[str], live: AirbyteConnection) -> Plan:
    defined, result = definition.connection, Plan()
    if defined.destination_id and _placement(defined) != _placement(live):
        result.refused = dict.fromkeys(selection, f"the connection now writes to other tables. {RELOAD}")
        return result
    by_key = {stream.key: stream for stream in live.streams}
    # Declared by hand, a stream may have no namespace, and the name of its table.
    by_table, by_name = collections.defaultdict(list), collections.defaultdict(list)
    for stream in live.streams:
        by_table[_loosely(live.prefix, stream.name)].append(stream)
        by_name[_loosely(None, stream.name)].append(stream)
    for output in selection:
        wanted = definition.targets[output].stream
        found = [by_key[wanted.key]] if wanted.key in by_key else []
        if not found and not defined.destination_id:
            similar = by_table[_loosely(defined.prefix, wanted.name)] or by_name[_loosely(None, wanted.name)]
            found = [stream for stream in similar if wanted.namespace in (None, stream.namespace)]
        if len(found) == 1:
            result.streams[output] = found[0]
        elif found:
            labels = " or ".join(stream.label for stream in found)
            result.refused[output] = f"it could be {labels}. Declare it as an AirbyteStream with its namespace."
        elif defined.destination_id:
            result.refused[output] = f"the connection no longer syncs the stream {wanted.label}. {RELOAD}"
        else:
            tables = [f"{live.prefix or ''}{stream.name}" for stream in live.streams]
            shown = ", ".join(difflib.get_close_matches(wanted.name, tables, n=5, cutoff=0)) or "none"
            result.refused[output] = f"the connection syncs no stream for {wanted.label}. Its nearest tables: {shown}"
    return result


def _placement(connection: AirbyteConnection) -> tuple[str | None, ...]:
    kind = connection.namespace_definition
    custom = connection.namespace_format if kind == "custom_format" else None
    return connection.destination_id, connection.prefix or None, kind, custom


def _loosely(prefix: str | None, name: str) -> str:
    """The same for a stream and for its table, in any destination."""
    return re.sub(r"^_(?=\d)", "", re.sub(r"\W", "_", unaccented(f"{prefix or ''}{name}"))).casefold()
