"""Splits a stream from an API in two: Sling fetches its records into a file, and then loads that file."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from rivers_sling.compat.versions import merges_by_spec
from rivers_sling.definition.connections import FILES
from rivers_sling.definition.tables import resolve_object
from rivers_sling.definition.variables import map_text
from rivers_sling.plan.api_specs import Spec
from rivers_sling.plan.catalogs import StoredColumn
from rivers_sling.plan.loads import Load, Route
from rivers_sling.plan.plan import Plan

# The table is the state, and no records have no columns to make a table of.
FORCED = {"SLING_STATE": "", "SLING_ALLOW_EMPTY": "false"}

_MERGING = ("incremental", "backfill")
_OVERRIDES = ("mode", "primary_key", "update_key", "select", "columns")
_ON_VALUES = ("columns", "transforms", "datetime_format", "null_if", "empty_as_null", "max_decimals")
_OF_SOURCE = re.compile(r"\{(stream|source)[_.]name\}")
_STORE = r"\bstore\."


def with_feeders(loads: Sequence[Load], spec: Spec, plan: Plan) -> list[Load]:
    """These loads, each after the replication's streams that fill its queue, whether those are selected or not."""
    known = {name: load for name in spec.enabled if (load := _stream_of(name, plan))}
    known |= {load.name.lower(): load for load in loads}
    seen, ordered = set[str](), list[Load]()

    def add(load: Load) -> None:
        if load.name not in seen:
            seen.add(load.name)
            for other in known.values():
                if spec.feeds(other.name, load.name):
                    add(other)
            ordered.append(load)

    for load in loads:
        add(load)
    return ordered


def _stream_of(endpoint: str, plan: Plan) -> Load | None:
    named = [load for load in plan.loads if load.name.lower() == endpoint]
    matching = [
        dataclasses.replace(load, name=endpoint)
        for load in plan.loads
        if fnmatch.fnmatchcase(endpoint, load.name.lower())
    ]
    return next((load for load in named or matching if not load.settings.get("disabled")), None)


def with_spec(load: Load, spec: Spec, plan: Plan, version: Callable[[], str]) -> Load:
    """The load with what Sling would take from its endpoint.

    Raises:
        ValueError: It needs something that cannot pass from the fetch to the load.
    """
    name, overrides = load.name, spec.value(load.name, "overrides") or {}
    hooks = dict(load.settings.get("hooks") or {})
    for stage, added in (overrides.get("hooks") or {}).items():
        hooks[stage] = [*(hooks.get(stage) or ()), *added]
    taken = {key: overrides[key] for key in _OVERRIDES if overrides.get(key) and not (key == "mode" and plan.refreshes)}
    load = load.having(**taken, **{"hooks": hooks} if hooks else {})
    key = spec.value(name, "response", "records", "primary_key")
    merges = key and not (load.settings.get("mode") or plan.refreshes) and merges_by_spec(version)
    load = load.having(mode="incremental" if merges else load.mode)
    if key and not load.primary_key and (load.mode in _MERGING or not load.settings.get("select")):
        load = load.having(primary_key=key)
    needed = ["overrides", *["sync"] * (load.mode == "incremental")]
    needed += ["primary_key"] * (load.mode in _MERGING and not load.primary_key)
    if hidden := next((key for key in needed if spec.may_hide(name, key)), None):
        raise ValueError(
            f"We cannot read the {hidden} of a dynamic endpoint. List {name} under `endpoints` in the spec."
        )
    _refuse_shared_store(hooks, plan.config.get("hooks") or {}, spec)
    return load


def sync_columns(load: Load, spec: Spec, plan: Plan) -> dict[str, str]:
    """The column whose highest value each `sync` key starts from, where Sling would go on from an earlier run.

    Sling would save its own state after the fetch, when the rows have not arrived.

    Raises:
        ValueError: The table cannot stand in for `SLING_STATE`.
    """
    if load.mode != "incremental" or load.source_options.get("range"):
        return {}
    fields = spec.sync_fields(load.name)
    if not plan.settings.get("SLING_STATE"):
        update_key = spec.value(load.name, "response", "records", "update_key")
        has_table = load.table(plan.route) is not None
        return {key: field for key, field in fields.items() if field and field == update_key and has_table}
    for key, field in fields.items():
        if not field or not load.table(plan.route):
            raise ValueError(
                f"SLING_STATE would save the sync key {key} before the rows have arrived. Load a table, and fill the "
                "key with `aggregation: maximum` of a field of the records. Or unset SLING_STATE to read all records."
            )
    return {key: str(field).replace(".", "__") for key, field in fields.items()}


def sync_value(highest: Any, column: StoredColumn) -> Any:
    """A column's highest value as a JSON number, as text, or as an ISO date or time."""
    if column.is_text:
        return highest
    if re.fullmatch(r"-?\d+(\.\d*)?", text := str(highest)):
        return int(number) if (number := Decimal(text)) % 1 == 0 else float(number)
    if column.type == "date":
        return text[:10]
    instant = datetime.fromisoformat(text)
    return instant.replace(tzinfo=instant.tzinfo or UTC).astimezone(UTC).isoformat().replace("+00:00", "Z")


def fetching(load: Load, folder: str) -> dict[str, Any]:
    """The keys of a stream that writes each record as one text, which Sling has no type to guess for."""
    options = {key: one for key, one in load.source_options.items() if key not in _ON_VALUES}
    return {
        **{key: load.settings[key] for key in ("mode", "primary_key", "update_key") if load.settings.get(key)},
        # A later Sling also runs the endpoints that this one depends on, with the same keys.
        "object": f"file://{folder}/{{stream_name}}.jsonl",
        "columns": {"*": "string"},
        "source_options": {**options, "flatten": False},
        "target_options": {"format": "jsonlines"},
    }


def from_file(load: Load, path: str, route: Route) -> Load:
    """The load of the fetched records. The API has chosen them, so no key or range leaves any out."""
    names = {"stream": load.name.lower(), "source": route.source.name.lower()}
    settings = {key: one for key, one in load.settings.items() if key not in ("update_key", "where", "sql", "files")}
    settings["object"] = resolve_object(load.template, load.name, {"source_name": names["source"]})
    settings = map_text(settings, lambda text: _OF_SOURCE.sub(lambda found: names[found[1]], text))
    if load.mode in _MERGING:
        settings["mode"] = "incremental" if load.primary_key else "snapshot"
    if "select" in settings:
        settings["select"] = [one for one in settings["select"] or () if not str(one).startswith("-")]
    options = {key: one for key, one in load.source_options.items() if key in _ON_VALUES}
    settings["source_options"] = {"null_if": "", **options, "format": "jsonlines", "flatten": 1}
    return dataclasses.replace(load, name=f"file://{path}", settings=settings, endpoint=load.name)


def fetched(load: Load, texts: frozenset[str] | None) -> Load:
    """The load of a file that has these columns of text, or no rows. Then it runs only for its hooks."""
    if texts is not None:
        return dataclasses.replace(load, texts=texts)
    options = {"format": "jsonlines"}  # Sling fails on an empty file that it must flatten
    return load.having(mode="snapshot", source_options=options, primary_key=[], select=[], columns={}, transforms=[])


def plan_of_files(plan: Plan) -> Plan:
    """The plan for the loads of `from_file`. The `start` hooks run with the fetch."""
    hooks = {stage: own for stage, own in (plan.config.get("hooks") or {}).items() if stage != "start"}
    config = {key: one for key, one in plan.config.items() if key not in ("defaults", "hooks")}
    config |= {"source": FILES.name, "env": _unforced(config.get("env") or {})} | ({"hooks": hooks} if hooks else {})
    route = Route(FILES, plan.route.target)
    return dataclasses.replace(plan, route=route, config=config, settings=_unforced(plan.settings))


def _unforced(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in variables.items() if name not in FORCED}


def _refuse_shared_store(own: Mapping[str, Any], common: Mapping[str, Any], spec: Spec) -> None:
    later = str([own, {stage: hooks for stage, hooks in common.items() if stage != "start"}])
    is_filled_early = common.get("start") or spec.mentions(r"'output': '(context\.store|env)\.")
    if (own.get("pre") and spec.mentions(_STORE)) or (is_filled_early and re.search(_STORE, later)):
        raise ValueError(
            "Its `start` hooks and its spec run in one Sling process, and its other hooks in the next, so they cannot "
            "share a `store`. Set the values for the spec in `start` hooks, and those for hooks in `pre` hooks."
        )
    for variable in re.findall(r"\benv\.(\w+)", later):
        if spec.mentions(rf"'output': 'env\.{variable}'"):
            raise ValueError(f"Its hooks run in another process than its spec, which sets {variable}. Query the table.")
