"""Reads a replication, and gives each stream an output."""

import copy
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_sling.definition import variables, wildcards
from rivers_sling.definition.config import load
from rivers_sling.definition.streams import SlingStream, sql_files, with_defaults
from rivers_sling.definition.tables import looks_like_file, resolve_object, table_of

_HOW_TO_SPLIT = "Use stream_assets(), which gives each stream a step of its own."


class SlingReplication:
    """A Sling replication, with one output for each stream that is not disabled.

    Args:
        config: The path of a YAML or JSON file, or the replication itself.
        asset_def_fn: Builds a stream's output. The default is `SlingStream.output_def`.

    Attributes:
        config: The replication, as plain dicts and lists.
        streams: The stream of each output, by the output's name.
        output_defs: The outputs.

    Raises:
        ValueError: The replication is malformed, or two outputs get the same name.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        asset_def_fn: Callable[[SlingStream], rs.AssetDef] | None = None,
    ) -> None:
        self.config = load(config)
        env = variables.by_name(self.config.get("env") or {})
        fixed = {name: value for name, value in env.items() if _is_literal(value)}
        ends = {f"{end}_name": str(variables.fill(self.config.get(end), fixed)).lower() for end in ("source", "target")}
        defaults = self.config.get("defaults") or {}
        shared = kit.code_version({**self.config, "streams": None, "defaults": _without_description(defaults)})
        left_out = wildcards.left_out(self.config["streams"])

        outputs = []
        for name, own in self.config["streams"].items():
            settings = variables.fill(with_defaults(own, defaults), fixed)
            if settings.get("disabled") is True:
                continue
            source = variables.fill(name, fixed)
            stream = SlingStream(name=name, config=own or {})
            stream._default_tags = defaults.get("tags")
            stream._table = _table_metadata(source, settings, ends)
            output = (asset_def_fn or SlingStream.output_def)(stream)
            if not isinstance(output, rs.AssetDef):
                raise TypeError(f"asset_def_fn must return an AssetDef, but gave {output!r} for the stream {name}.")
            queries = [path.read_bytes().splitlines() for path in sql_files(source, settings).values() if path.exists()]
            version = kit.code_version(shared, name, _without_description(own or {}), queries, left_out.get(name))
            outputs.append((stream, kit.complete(output, metadata=stream._table, code_version=version)))
        if not outputs:
            raise ValueError("The replication has no enabled streams, so it would have no output.")
        kit.check_names((f"stream {stream.name}", output) for stream, output in outputs)
        self.streams = {output.name or "": stream for stream, output in outputs}
        self.output_defs = [output for _, output in outputs]

    def assets(self, **options: Any) -> Callable[[Callable[..., Any]], rs.MultiAsset]:
        """Decorate a function that runs the replication, to get one step with every output.

        Args:
            options: `gate`, `retry`, and the arguments of `rivers.Asset.from_multi`.
        """
        return lambda body: kit.multi_asset(body, self.output_defs, how_to_split=_HOW_TO_SPLIT, **options)

    def stream_assets(self, *, resource_key: str = "sling", **options: Any) -> list[rs.MultiAsset]:
        """One step for each stream, so that a stream that fails holds back exactly its own dependents.

        Args:
            resource_key: The name of the `SlingResource` in the repository.
            options: As for `assets`, except `name`.
        """

        def run_for(output: str) -> Callable[..., Any]:
            part = copy.copy(self)  # it is pickled for each step
            part.streams, part.output_defs = {output: self.streams[output]}, []
            return functools.partial(_replicate, part)

        return kit.asset_per_output(self.output_defs, run_for, resource_key=resource_key, **options)


def _replicate(replication: SlingReplication, context: kit.Context, sling: Any) -> Any:
    return sling.replicate(context, replication)


def _is_literal(value: Any) -> bool:
    return "$" not in value if isinstance(value, str) else isinstance(value, int | float | None)


def _without_description(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "description"}


def _table_metadata(stream: str, settings: Mapping[str, Any], ends: Mapping[str, str]) -> dict[str, str]:
    template = str(settings.get("object") or "")
    target = resolve_object(template, stream, ends)
    table = None if "{" in target or looks_like_file(target) else table_of(target)
    if table is None or wildcards.expands(stream, settings):
        return {}
    # The connections belong to the resource, so only a URL tells that the target is not DuckDB.
    scheme, is_url, _ = ends["target_name"].partition("://")
    duckdb = not is_url or scheme in ("duckdb", "motherduck")
    return kit.table_metadata(table.schema, table.name, database=table.database, duckdb=duckdb)
