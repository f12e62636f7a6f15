"""Gives each stream of a replication an output."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_sling.definition import variables, wildcards
from rivers_sling.definition.code_versions import CodeVersions, file_version
from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.streams import SlingStream, sql_files, with_defaults
from rivers_sling.definition.tables import comparable, looks_like_file, resolve_object, table_of

AssetDefFn = Callable[[SlingStream], rs.AssetDef]

_ANY = "rivers0any"  # stands for a wildcard, where Sling's cleaning of names would turn `*` into `_`
# These differ from run to run, and every table that they give belongs to the stream.
_OF_THE_RUN = re.compile(r"partition_\w+|run_timestamp|stream[_.]run_id|YY(YY)?|MMM?|DD|HH|hh|mm|ss|timestamp\..+")


class Outputs:
    """A checked replication, and its outputs.

    Args:
        config: The replication.
        asset_def_fn: Builds a stream's output.
        discovered: The tables of some wildcards, which become streams of their own.

    Attributes:
        streams: The stream of each output, by the output's name.
        output_defs: The outputs.
    """

    def __init__(
        self,
        config: dict[str, Any],
        asset_def_fn: AssetDefFn | None,
        discovered: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._discovered = dict(discovered or {})
        self.config = config = {**config, "streams": _with_tables(config["streams"], discovered or {})}
        self._file_versions: dict[tuple[str, str], str] = {}
        env = variables.by_name(config.get("env") or {})
        fixed = {name: value for name, value in env.items() if _is_literal(value)}
        ends = {f"{end}_name": str(variables.fill(config.get(end), fixed)).lower() for end in ("source", "target")}
        target = Endpoint("", {"url": "file://" if ends["target_name"] == "local" else ends["target_name"]})
        names = {f"sling/{end}": variables.fill(config.get(end), fixed) for end in ("source", "target")}
        connections = {
            key: name for key, name in names.items() if isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)
        }
        defaults, versions = config.get("defaults") or {}, CodeVersions(config)

        enabled = []
        for name, own in config["streams"].items():
            settings = variables.fill(with_defaults(own, defaults), fixed)
            if settings.get("disabled") is not True:
                enabled.append((name, SlingStream(name=name, config=own or {}), settings))
        wanted = collections.Counter(stream.asset_name for _, stream, _ in enabled)

        outputs = []
        for name, stream, settings in enabled:
            source = variables.fill(name, fixed)
            stream._shares_object = wanted[stream.asset_name] > 1
            stream._default_tags = defaults.get("tags")
            stream._table = _table_metadata(source, settings, ends, target) | connections
            output = kit.define_output(asset_def_fn or SlingStream.output_def, stream, f"the stream {name}")
            paths = {key: path for key, path in sql_files(source, settings).items() if "{" not in str(path)}
            contents = {key: path.read_bytes() if path.exists() else None for key, path in paths.items()}
            self._file_versions |= {(name, key): file_version(content) for key, content in contents.items()}
            kit.complete(output, metadata=stream._table, code_version=versions.of(name, contents))
            output.metadata = _without_guesses(output.metadata or {}, stream._table)
            outputs.append((stream, output))
        if not outputs:
            raise ValueError("The replication has no enabled streams, so it would have no output.")
        kit.check_names((f"stream {stream.name}", output) for stream, output in outputs)
        self.streams = {output.name or "": stream for stream, output in outputs}
        self.output_defs = [output for _, output in outputs]

    def _discoverable(self) -> list[str]:
        """The wildcards that stand for the same tables in every run."""
        defaults = self.config.get("defaults")
        names = (stream.name for stream in self.streams.values() if "{partition_" not in stream.name)
        return [
            name for name in names if wildcards.expands(name, with_defaults(self.config["streams"][name], defaults))
        ]

    def _was_edited(self, stream: str, key: str, content: bytes) -> bool:
        """Whether this SQL file of a stream is no longer what its code version stands for."""
        return self._file_versions.get((stream, key)) not in (None, file_version(content))


def _with_tables(streams: Mapping[str, Any], discovered: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """A table that a stream names is no longer its wildcard's, so the wildcard is left with any new ones."""
    named = set(map(comparable, streams)) if discovered else set()
    found: dict[str, Any] = {}
    for name, own in streams.items():
        found |= {table: own for table in discovered.get(name, ()) if comparable(table) not in named}
        found[name] = own
    return found


def _without_guesses(metadata: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
    """What an `asset_def_fn` says of the table replaces what we could not work out."""
    has_own_pattern = metadata.get("table/pattern") != ours.get("table/pattern")
    if not has_own_pattern and not metadata.keys() >= {"table/schema", "table/name"}:
        return dict(metadata)
    guesses = {(key, ours.get(key)) for key in ("table/pattern", "table/unknown", "table/none")}
    return dict(item for item in metadata.items() if item not in guesses)


def _is_literal(value: Any) -> bool:
    return "$" not in value if isinstance(value, str) else isinstance(value, int | float | None)


def _table_metadata(
    stream: str, settings: Mapping[str, Any], ends: Mapping[str, str], target: Endpoint
) -> dict[str, str]:
    """Which tables a stream writes, as far as the replication tells. The connections belong to the resource."""
    if wildcards.expands(stream, settings):
        stream = re.sub(r"[*?]+", _ANY, stream)
    text = resolve_object(str(settings.get("object") or ""), stream, ends)
    if target.is_files or looks_like_file(text):
        return {"table/none": "files"}
    unknown = [name for name in variables.VARIABLE.findall(text) if not _OF_THE_RUN.fullmatch(name)]
    table = table_of(re.sub(_ANY, "*", variables.VARIABLE.sub("*", text), flags=re.IGNORECASE))
    database, schema, name = table or (None, None, "*")
    schema = schema or target.schema
    if "*" in f"{schema}.{name}":
        found = {"table/pattern": f"{schema or '*'}.{name}"}
    else:
        address = kit.TableAddress(name, schema, None if "*" in (database or "") else database)
        found = address.metadata(duckdb=target.type in ("", "duckdb", "motherduck"))
    if not schema or "target_schema" in unknown:
        found["table/unknown"] = "The connection's default schema is not known here: write the schema in `object`."
    elif unknown:
        found["table/unknown"] = (
            f"{{{unknown[0]}}} has no value until the run: give it a plain value under `env`, "
            "or set table/schema and table/name in an asset_def_fn."
        )
    return found
