"""Matches a step's outputs to the streams that the connection syncs now."""

import collections
import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteStream
from rivers_airbyte.definition.outputs import Definition
from rivers_airbyte.definition.tables import unaccented

RELOAD = "Reload the code location."


@dataclass
class Plan:
    """What a sync will write.

    Attributes:
        streams: For each selected output, the stream that writes it.
        refused: For the other selected outputs, why none will.
        others: The streams that Airbyte syncs as well, since it can only sync a whole connection.
        unknown: Those of `others` that the connection got after the step was defined.
    """

    streams: dict[str, AirbyteStream] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    others: list[AirbyteStream] = field(default_factory=list)
    unknown: list[AirbyteStream] = field(default_factory=list)

    @property
    def note(self) -> str | None:
        selected = len({stream.key for stream in self.streams.values()})
        text = f"Airbyte syncs the whole connection: {selected + len(self.others)} streams, for {selected} selected."
        return text if self.others else None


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
        wanted = definition.tables[output].stream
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
    selected = {stream.key for stream in result.streams.values()}
    known = {table.stream.key for table in definition.tables.values()}
    result.others = [stream for stream in live.streams if stream.key not in selected]
    result.unknown = [stream for stream in result.others if defined.destination_id and stream.key not in known]
    return result


def _placement(connection: AirbyteConnection) -> tuple[str | None, ...]:
    kind = connection.namespace_definition
    custom = connection.namespace_format if kind == "custom_format" else None
    return connection.destination_id, connection.prefix or None, kind, custom


def _loosely(prefix: str | None, name: str) -> str:
    """The same for a stream and for its table, in any destination."""
    return re.sub(r"^_(?=\d)", "", re.sub(r"\W", "_", unaccented(f"{prefix or ''}{name}"))).casefold()
