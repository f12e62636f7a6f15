"""Questions to Sling that write nothing."""

import json
from collections.abc import Sequence
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.definition import wildcards
from rivers_sling.definition.connections import Endpoint, with_connections
from rivers_sling.errors import SlingError
from rivers_sling.plan.loads import Load
from rivers_sling.results import events as log
from rivers_sling.run.command import Cli
from rivers_sling.run.prepare import Job

AS_JSON = {"SLING_OUTPUT": "json"}

_MARKER = "rivers_wildcard_"
_UNUSED = {"object": "rivers.unused"}
_WITH_FOREIGN_KEYS = (
    "select distinct table_schema, table_name from information_schema.table_constraints "
    "where constraint_type = 'FOREIGN KEY'"
)
_ENFORCE_FOREIGN_KEYS = ("postgres", "mysql", "mariadb", "sqlserver", "azuresql")
_IGNORE_FOREIGN_KEYS = ("snowflake", "bigquery", "redshift", "clickhouse", "file", "s3", "gs", "azure", "r2")


def matches(job: Job, patterns: Sequence[Load], selected: set[str], cli: Cli) -> dict[str, list[str]]:
    """What each wildcard stands for, by the stream's key, from a dry run.

    Sling does not say which wildcard a table came from. It keeps their order, so a made-up stream goes before each.
    """
    by_name = {load.name: load for load in patterns}
    ordered = [by_name[name] for name in wildcards.narrowest_first(by_name)]
    while ordered[-1].stream not in selected:
        ordered.pop()
    # Sling leaves a table out of a wildcard when another stream names it, even a disabled one.
    streams: dict[str, Any] = {
        load.name: {**_UNUSED, "disabled": True, "single": True} for load in job.loads if load.name not in by_name
    }
    markers = {f"{_MARKER}{number}": load for number, load in enumerate(ordered)}
    for marker, load in markers.items():
        streams |= {marker: _UNUSED, load.name: {"object": load.template}}
    config = {key: job.config[key] for key in ("source", "target")} | {"streams": streams}
    process = cli.replication(config, {"SLING_DRY_RUN": "true", "SLING_THREADS": ""})

    found: dict[str, list[str]] = {load.stream: [] for load in ordered}
    names: list[str] = []
    for line in process:
        if name := log.started(log.message_of(line.raw)):
            if name in markers:
                names = found[markers[name].stream]
            else:
                names.append(name)
    if process.returncode:
        raise SlingError(failure_of(process))
    return found


def why_target_needs_order(loads: Sequence[Load], job: Job, cli: Cli) -> str | None:
    """Why these tables must be written one after another, as far as the target tells."""
    target = job.route.target
    if target.type in _IGNORE_FOREIGN_KEYS:
        return None
    if target.type not in _ENFORCE_FOREIGN_KEYS:
        return f"the target is {target.type or 'of a type that only Sling knows'}"
    # Under a name of its own, since the target may be a URL with a password.
    env = with_connections(AS_JSON, [Endpoint("RIVERS_SLING_TARGET", target.properties)])
    answer = answer_of(cli.sling("conns", "exec", "RIVERS_SLING_TARGET", _WITH_FOREIGN_KEYS, env=env))
    if "rows" not in answer:
        return "the target's foreign keys could not be read"
    tied: set[tuple[str | None, str]] = {(schema.lower(), name.lower()) for schema, name in answer["rows"] or ()}
    tied |= {(None, name) for _, name in tied}
    for load in loads:
        table = load.table(job.route)
        if table is None or "{" in str(table) or (table.schema, table.name) in tied:
            return f"{table} may have a foreign key"
    return None


def answer_of(process: kit.Process) -> dict[str, Any]:
    """Run a `sling conns` command, and give the JSON that it printed, or an empty dict."""
    answers = [line.raw for line in process if line.raw.startswith(('{"fields":', '{"error":')) and line.raw[-1] == "}"]
    return dict(json.loads(answers[-1])) if answers else {}


def failure_of(process: kit.Process) -> str:
    return process.tail().rpartition("fatal:")[2].strip() or f"exit code {process.returncode}"
