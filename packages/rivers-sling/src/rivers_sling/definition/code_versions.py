"""A stream's code version: whatever in the replication and its SQL files can change the stream's rows."""

from collections.abc import Mapping
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.definition import wildcards


class CodeVersions:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._streams = config["streams"]
        defaults = _without_description(config.get("defaults"))
        self._shared = kit.code_version({**config, "streams": None, "defaults": defaults})
        self._left_out = wildcards.left_out(self._streams)

    def of(self, stream: str, sql_files: Mapping[str, bytes | None]) -> str:
        queries = [content.splitlines() for content in sql_files.values() if content is not None]
        own = _without_description(self._streams[stream])
        return kit.code_version(self._shared, stream, own, queries, self._left_out.get(stream))


def file_version(content: bytes | None) -> str:
    return kit.code_version(content and content.splitlines())


def _without_description(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (settings or {}).items() if key != "description"}
