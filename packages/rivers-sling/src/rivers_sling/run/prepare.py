"""Gathers what one run needs from its surroundings: variables, connections and SQL files."""

import collections
import contextlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.definition import connections, document, variables
from rivers_sling.definition.connections import Endpoint, SlingConnection, with_connections
from rivers_sling.definition.dotenv import read_dotenv
from rivers_sling.definition.outputs import Outputs
from rivers_sling.definition.streams import sql_files, with_defaults
from rivers_sling.plan import arguments, refusals
from rivers_sling.plan.loads import Load, Route
from rivers_sling.plan.partitions import for_partition, partition_values
from rivers_sling.plan.plan import Plan
from rivers_sling.run.secrets import mask_connection


def environment(masker: kit.Masker) -> dict[str, str]:
    """This process's variables, and those of `.env.sling`."""
    dotenv = read_dotenv()
    masker.add_from(dotenv)
    return {**dotenv, **os.environ}


def prepare(
    replication: Outputs,
    selected: Collection[str],
    defined: Sequence[SlingConnection],
    context: kit.Context | None,
    *,
    env: Mapping[str, Any],
    mode: str | None,
    masker: kit.Masker,
    refreshes: bool = False,
) -> Plan:
    """Resolve a replication for one run. With `refreshes`, each stream loads its table from nothing, if that is safe.

    Raises:
        ValueError: A variable is not set, or a connection cannot be used.
    """
    config, environ = replication.config, environment(masker)
    partition = partition_values(kit.partition_of(context))
    several = len(kit.partitions_of(context)) > 1
    own = {**variables.with_braces(config.get("env") or {}), **env}
    # A file's own `partition_key` is for running Sling by hand.
    own = connections.with_secrets_marked({name: item for name, item in own.items() if name not in partition})
    names = {end: _end_name(config, end, own, masker, environ) for end in ("source", "target")}
    by_name = {connection.name.upper(): connection._properties() for connection in defined}
    used = {name.upper(): by_name[name.upper()] for name in names.values() if name.upper() in by_name}
    own, used = kit.resolve([own, used], masker, environ)

    in_file = connections.env_yaml(environ)
    known = variables.by_name(own)
    settings = {name: document.as_text(item) for name, item in {**in_file["variables"], **environ, **known}.items()}
    route = Route(*(_endpoint(end, name, used, in_file["connections"], environ) for end, name in names.items()))
    _check_files(route)

    given = {name: known.pop(name) for name in env if name in known}
    # Sling must not fill in one that leads to a value of this run, which it would not escape.
    own = {
        name: item
        for name, item in own.items()
        if name in given or {*given, *partition}.isdisjoint(variables.VARIABLE.findall(str(item)))
    }
    rest = {key: variables.fill(item, known) for key, item in config.items() if key not in ("streams", "env") and item}
    rest |= {"source": route.source.name, "target": route.target.name, "env": own}
    if rest.get("hooks"):
        rest["hooks"] = arguments.in_settings(arguments.in_settings(rest["hooks"], given, route), partition, route)

    has_token = any(value for name, value in settings.items() if re.fullmatch(r"SLING_\w*TOKEN", name))
    lacks_state = settings.get("SLING_STATE") and not has_token
    loads, refused, edited = [], {}, set()
    for stream, keys in config["streams"].items():
        name = variables.fill(document.as_text(stream), known)
        load = Load(stream, name, with_defaults(variables.fill(keys, known), rest.get("defaults")))
        load = load.having(mode=mode) if mode else load
        try:
            load = refusals.refreshing(load) if refreshes else load
            load = arguments.in_load(load, given, route) if given else load
            files = _sql_files(load) if stream in selected else {}
            if any(replication._was_edited(stream, key, content) for key, content in files.items()):
                edited.add(stream)
            for key, content in files.items():
                text = variables.fill(content.decode("utf-8-sig"), known)
                load = load.having(sql=text) if key == "sql" else load.with_target_options(**{key: text})
                load = arguments.in_load(load, given, route) if given else load
            load = for_partition(load, partition, route, several=several)
            if lacks_state and (why := refusals.without_licence(load, "state")):
                raise ValueError(why.removesuffix("."))
            if route.target.type == "duckdb" and "'" in load.template:
                raise ValueError("an apostrophe in the name of a DuckDB table makes Sling wait for ever")
        except ValueError as error:
            if stream in selected:
                refused[stream] = f"The stream {stream} cannot run: {error}."
        loads.append(load)
    counts = collections.Counter(load.name for load in loads if load.stream in selected)
    for load in loads:
        if load.stream in selected and (count := counts[load.name]) > 1:
            refused[load.stream] = f"With their variables filled in, {count} streams have the name {load.name}."

    exported = [end for end in (route.source, route.target) if end.name.upper() in used or end.type == "duckdb"]
    if rest.get("hooks") or "SLING_STATE" in settings or any(load.settings.get("hooks") for load in loads):
        for name in by_name.keys() - used.keys():  # these may name any connection
            with contextlib.suppress(ValueError):
                exported.append(Endpoint(name, kit.resolve(by_name[name], masker, environ)))
    for endpoint in (route.source, route.target, *exported):
        mask_connection(endpoint, masker)
    return Plan(
        route, rest, loads, with_connections(environ, exported), settings, refused, frozenset(edited), refreshes
    )


def _endpoint(
    end: str, name: str, defined: Mapping[str, Any], in_file: Mapping[str, Any], environ: Mapping[str, str]
) -> Endpoint:
    properties = defined.get(name.upper())
    if properties is None:
        properties = connections.found_by_sling(name, environ, in_file)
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


def _end_name(
    config: Mapping[str, Any], end: str, env: Mapping[str, Any], masker: kit.Masker, environ: Mapping[str, str]
) -> str:
    if not (name := config.get(end)):
        raise ValueError(f"The replication has no `{end}`. Give it the name of a connection.")
    needed = {key: item for key, item in variables.by_name(env).items() if key in str(name)}
    name, needed = kit.resolve([name, needed], masker, environ)
    return str(variables.fill(name, needed))


def _sql_files(load: Load) -> dict[str, bytes]:
    """We read them, since Sling would put a run's values into them unescaped."""
    found = {}
    for key, path in sql_files(load.name, load.settings).items():
        try:
            found[key] = path.read_bytes()
            found[key].decode()
        except (OSError, UnicodeError) as error:
            raise ValueError(f"its {key} file {path.absolute()} cannot be read as UTF-8 text ({error})") from None
    return found
