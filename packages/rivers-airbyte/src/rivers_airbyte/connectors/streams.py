"""Chooses the streams of a connector's catalog, and how each is synced."""

import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import rivers_integration_kit as kit
from rivers_airbyte.connectors.config import Json
from rivers_airbyte.definition.columns import columns_of
from rivers_airbyte.definition.connection import AirbyteStream

# For each of Airbyte's sync modes: the source's mode, the destination's, and dlt's write disposition.
_MODES = {
    "full_refresh_overwrite": ("full_refresh", "overwrite", "replace"),
    "full_refresh_append": ("full_refresh", "append", "append"),
    "incremental_append": ("incremental", "append", "append"),
    "incremental_deduped_history": ("incremental", "append_dedup", "merge"),
}


@dataclass(frozen=True)
class Chosen:
    """A stream, with every setting decided.

    Attributes:
        resource: The name of its dlt resource.
        stream: Its settings.
        described: The connector's own description of it.
        keeps_repeats: An incremental append takes all that the connector sends.
    """

    resource: str
    stream: AirbyteStream
    described: Json
    keeps_repeats: bool = False

    @property
    def incremental(self) -> bool:
        return _MODES[self.stream.sync_mode or ""][0] == "incremental"

    @property
    def disposition(self) -> str:
        return _MODES[self.stream.sync_mode or ""][2]

    @functools.cached_property
    def columns(self) -> list[kit.Column]:
        # dlt would leave a JSON column empty for a plain string or number.
        return columns_of((self.described.get("json_schema") or {}).get("properties") or {}, mixed="text")

    @functools.cached_property
    def key_fields(self) -> list[tuple[str, str]]:
        """The name and the column type of each field of the primary key."""
        types = {column.name: column.type for column in self.columns}
        return [(path[0], types.get(path[0], "")) for path in self.stream.primary_key]

    def configured(self) -> Json:
        """Its entry in the catalog that `read` takes."""
        source_mode, destination_mode, _ = _MODES[self.stream.sync_mode or ""]
        return {
            "stream": self.described,
            "sync_mode": source_mode,
            "destination_sync_mode": destination_mode,
            "cursor_field": self.stream.cursor_field,
            "primary_key": self.stream.primary_key,
        }


def choose(
    catalog: Sequence[Json], wanted: Iterable[str | AirbyteStream] | None, keep_repeats: Collection[str] = ()
) -> list[Chosen]:
    """Raises `ValueError` for a stream that the connector does not have, or cannot sync in that way."""
    offered = [(AirbyteStream(name=each["name"], namespace=each.get("namespace")), each) for each in catalog]
    named = collections.Counter(stream.name for stream, _ in offered)
    chosen = {}
    for wish in [stream for stream, _ in offered] if wanted is None else wanted:
        wish = AirbyteStream(name=wish) if isinstance(wish, str) else wish
        found = [pair for pair in offered if pair[0].label == wish.label]
        found = found or [pair for pair in offered if pair[0].name == wish.label]
        if len(found) != 1:
            labels = ", ".join(stream.label for stream, _ in found or offered)
            raise ValueError(f"The connector has {len(found) or 'no'} streams named {wish.label!r}. It has: {labels}")
        [(stream, described)] = found
        resource = stream.label.replace(".", "_") if named[stream.name] > 1 else stream.name
        chosen[stream.key] = Chosen(resource, _settle(stream, wish, described), described, stream.label in keep_repeats)
    if not chosen:
        raise ValueError("There is no stream to read.")
    if unknown := set(keep_repeats) - {each.stream.label for each in chosen.values()}:
        raise ValueError(f"keep_repeats names streams that are not read: {', '.join(sorted(unknown))}")
    return list(chosen.values())


def _settle(stream: AirbyteStream, wish: AirbyteStream, described: Json) -> AirbyteStream:
    cursor = wish.cursor_field or described.get("default_cursor_field") or []
    key = wish.primary_key or described.get("source_defined_primary_key") or []
    supported = described.get("supported_sync_modes") or ["full_refresh"]
    resumes = "incremental" in supported and bool(cursor or described.get("source_defined_cursor"))
    merges = bool(key) and all(len(path) == 1 for path in key)
    best = "incremental_deduped_history" if merges else "incremental_append"
    mode = wish.sync_mode or (best if resumes else "full_refresh_overwrite")
    if mode not in _MODES:
        raise ValueError(f"The sync_mode of {stream.label} must be one of {', '.join(_MODES)}, not {mode!r}.")
    if _MODES[mode][0] == "incremental" and not resumes:
        why = "needs a cursor_field" if "incremental" in supported else "is not supported by the connector"
        raise ValueError(f"An incremental sync of {stream.label} {why}.")
    if _MODES[mode][2] == "merge" and not merges:
        raise ValueError(f"Deduplicating {stream.label} needs a primary_key of top-level fields.")
    return stream.model_copy(update={"sync_mode": mode, "cursor_field": cursor, "primary_key": key})
