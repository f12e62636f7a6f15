"""Gathers what one run needs from its surroundings: variables, connections and SQL files."""

import collections
import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.definition import connections, document, variables
from rivers_sling.definition.connections import Endpoint, SlingConnection, with_connections
from rivers_sling.definition.streams import sql_files, with_defaults
from rivers_sling.plan.loads import Load, Route, for_partition


@dataclass(frozen=True)
class Job:
    """A replication with everything filled in.

    Attributes:
        config: The replication without its streams.
        loads: All streams in order, also those that are disabled or not selected.
        env: The environment for Sling, with the connections.
        settings: Every variable as Sling will see it, also those from the replication and from `env.yaml`.
    """

    route: Route
    config: Mapping[str, Any] = field(repr=False)
    loads: Sequence[Load] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    settings: Mapping[str, str] = field(repr=False)

    def replication_of(self, loads: Sequence[Load]) -> dict[str, Any]:
        """A replication with only these streams. What they take from the defaults is left for Sling to merge."""
        defaults = self.config.get("defaults") or {}
        streams = {
            load.name: {key: value for key, value in load.settings.items() if (key, value) not in defaults.items()}
            for load in loads
        }
        return {**self.config, "streams": streams}


def prepare(
    config: Mapping[str, Any],
    selected: set[str],
    defined: Sequence[SlingConnection],
    context: kit.Context,
    *,
    env: Mapping[str, Any],
    mode: str | None,
    masker: kit.Masker,
) -> Job:
    """Resolve a replication for one run.

    Raises:
        ValueError: A variable is not set, or a selected stream cannot be loaded safely.
    """
    values = variables.partition_values(kit.partition_of(context))
    several = len(kit.partitions_of(context)) > 1
    own = {**variables.with_braces(config.get("env") or {}), **env}
    # A file's own `partition_key` is for running Sling by hand.
    own = connections.with_secrets_marked({name: item for name, item in own.items() if f"{{{name}}}" not in values})
    names = {end: _end_name(config, end, own, masker) for end in ("source", "target")}
    by_name = {connection.name.upper(): connection._properties() for connection in defined}
    used = {name.upper(): by_name[name.upper()] for name in names.values() if name.upper() in by_name}
    own, used = kit.resolve([own, used], masker)

    in_file = connections.env_yaml()
    known = variables.by_name(own)
    known |= {name: variables.Text(known[name]) for name in env if isinstance(known.get(name), str)}
    settings = {name: document.as_text(item) for name, item in {**in_file["variables"], **os.environ, **known}.items()}
    route = Route(*(_endpoint(end, name, used, in_file["connections"], masker) for end, name in names.items()))
    _check_files(route)

    rest = {key: variables.fill(item, known) for key, item in config.items() if key not in ("streams", "env") and item}
    rest |= {"source": route.source.name, "target": route.target.name, "env": own}
    loads = []
    for stream, keys in config["streams"].items():
        name = variables.fill(document.as_text(stream), known)
        load = Load(stream, name, with_defaults(variables.fill(keys, known), rest.get("defaults")))
        load = load.having(mode=mode) if mode else load
        if stream not in selected:
            with contextlib.suppress(ValueError):
                load = for_partition(load, values, route, several=several)
        else:
            try:
                load = for_partition(_with_sql(load, known), values, route, several=several)
                if route.target.type == "duckdb" and "'" in load.template:
                    raise ValueError("an apostrophe in the name of a DuckDB table makes Sling wait for ever")
            except ValueError as error:
                raise ValueError(f"The stream {stream} cannot run: {error}.") from None
        loads.append(load)
    for name, count in collections.Counter(load.name for load in loads if load.stream in selected).items():
        if count > 1:
            raise ValueError(f"With their variables filled in, {count} streams have the name {name}.")
    if values and rest.get("hooks"):
        rest["hooks"] = variables.in_settings(rest["hooks"], values, to_files=route.target.is_files)

    exported = [end for end in (route.source, route.target) if end.name.upper() in used or end.type == "duckdb"]
    if rest.get("hooks") or "SLING_STATE" in settings or any(load.settings.get("hooks") for load in loads):
        for name in by_name.keys() - used.keys():  # these may name any connection
            with contextlib.suppress(ValueError):
                exported.append(Endpoint(name, kit.resolve(by_name[name], masker)))
    return Job(route, rest, loads, with_connections(os.environ, exported), settings)


def _endpoint(
    end: str, name: str, defined: Mapping[str, Any], in_file: Mapping[str, Any], masker: kit.Masker
) -> Endpoint:
    properties = defined.get(name.upper())
    if properties is None:
        properties = connections.found_by_sling(name, os.environ, in_file)
        masker.add_from(connections.with_secrets_marked(Endpoint(name, properties).options))
        if "@" in (url := str(properties.get("url"))):
            masker.add(url)
    # A DuckDB connection is respelled for Sling, and so needs a name.
    return Endpoint(f"RIVERS_SLING_{end.upper()}" if name.startswith("duckdb://") else name, properties)


def _check_files(route: Route) -> None:
    if route.target.in_memory:
        raise ValueError("The target is a database in memory, which ends with Sling. Give its file as `instance`.")
    if route.source.type == "sqlite" and route.source.file and not os.path.exists(route.source.file):
        raise ValueError(f"The source {route.source.file} does not exist.")  # Sling would create it, empty
    for end in (route.source, route.target):
        # Sling can wait for ever for a DuckDB that could not start.
        if end.file and not os.path.isdir(os.path.dirname(end.file)):
            raise ValueError(f"The folder of {end.file} does not exist.")


def _end_name(config: Mapping[str, Any], end: str, env: Mapping[str, Any], masker: kit.Masker) -> str:
    if not (name := config.get(end)):
        raise ValueError(f"The replication has no `{end}`. Give it the name of a connection.")
    needed = {key: item for key, item in variables.by_name(env).items() if key in str(name)}
    name, needed = kit.resolve([name, needed], masker)
    return str(variables.fill(name, needed))


def _with_sql(load: Load, known: Mapping[str, Any]) -> Load:
    """Read the SQL files here, since Sling would put the partition into them unescaped."""
    for key, path in sql_files(load.name, load.settings).items():
        try:
            sql = variables.fill(path.read_text(encoding="utf-8-sig"), known, key)
        except (OSError, UnicodeError) as error:
            raise ValueError(f"its {key} file {path.absolute()} cannot be read as UTF-8 text ({error})") from None
        load = load.having(sql=sql) if key == "sql" else load.having(target_options={**load.target_options, key: sql})
    return load
