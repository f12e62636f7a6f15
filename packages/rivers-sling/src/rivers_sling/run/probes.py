"""Questions to the source and the target, asked through Sling. They write nothing there."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.compat import wordings
from rivers_sling.definition import wildcards
from rivers_sling.definition.connections import FILES, Endpoint, with_connections
from rivers_sling.errors import SlingError
from rivers_sling.plan.loads import Load
from rivers_sling.plan.plan import Plan
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.results.events import LogReader, Message, message_of, started
from rivers_sling.run.command import Command

ASKED = "asked"
AS_JSON = {"SLING_OUTPUT": "json"}

_MARKER = "rivers_wildcard_"
_UNUSED = {"object": "rivers.unused"}
_PLAIN_RUN = dict.fromkeys(("SLING_THREADS", "SLING_STATE", "SLING_SCHEMA_MIGRATION", "SLING_ALLOW_EMPTY"), "")


class Probe:
    """One Sling process that runs some queries into local files. `conns exec` would stop at 100 rows.

    Args:
        endpoint: The database, or the files.
        streams: The keys of a stream for each query, by any name.
        command: Starts Sling.
        describes: Only the columns are wanted.
        env: More variables for Sling.

    Attributes:
        errors: Why a query failed, by its name.
        columns: The columns of each query, with `describes`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        streams: Mapping[str, Mapping[str, Any]],
        command: Command,
        *,
        describes: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        folder = command.new_folder()
        self._files = {name: folder / f"{number}.jsonl" for number, name in enumerate(streams)}
        config = {
            "source": endpoint.name,
            "target": FILES.name,
            "defaults": {"mode": "full-refresh", "single": True, "target_options": {"format": "jsonlines"}},
            "streams": {name: {**streams[name], "object": f"file://{file}"} for name, file in self._files.items()},
        }
        env = with_connections({**_PLAIN_RUN, **(wordings.TRACE if describes else {}), **(env or {})}, [FILES])
        self._command, self._config, self._env = command, config, env
        self.reset()

    def reset(self) -> None:
        self.process = self._command.replication(self._config, self._env)
        self.errors: dict[str, str] = {}
        self.columns: dict[str, list[SourceColumn]] = {}
        self._reader = LogReader(list(self._files), self._command.version)
        self._reading: str | None = None

    def file(self, name: str) -> Path:
        return self._files[name]

    def rows(self, name: str) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), self._files[name].open("rb") as lines:
            yield from (json.loads(line, parse_float=Decimal) for line in lines)

    def read(self, message: Message) -> None:
        self._reader.read(message, 0)
        stream = self._reader.stream
        if message.text == wordings.READING:
            self._reading = stream
        elif self._reading == stream and (found := wordings.COLUMN.match(message.text)):
            columns = self.columns.setdefault(stream, [])
            if columns and columns[0].name == found["name"]:  # it lists them twice
                self._reading = None
                return
            kind, precision, scale = found["type"].lower(), int(found["precision"]), int(found["scale"])
            is_cut_off = precision >= 30 and not scale  # Sling shows a scale of 30 or more as 0
            columns.append(SourceColumn(found["name"], kind, 0 if is_cut_off else precision, scale, found["kind"]))

    def finish(self) -> None:
        for outcome in self._reader.finish(self.process.returncode):
            if outcome.error:
                self.errors[outcome.name] = self._reader.problem or outcome.error


def run_all(probes: Sequence[Probe]) -> None:
    """Run the probes, all at once. One that met another process's first look at a SQLite file runs again."""
    _run(probes)
    for probe in probes:
        if any(map(wordings.LOST_RACE.search, probe.errors.values())):
            probe.reset()
            _run([probe])


def _run(probes: Sequence[Probe]) -> None:
    by_process = {probe.process: probe for probe in probes}
    with contextlib.closing(kit.interleave(list(by_process))) as lines:
        for line in lines:
            by_process[line.process].read(message_of(line.raw))
    for probe in probes:
        probe.finish()


def matches(plan: Plan, selected: Collection[str], command: Command) -> dict[str, list[str]]:
    """What the wildcards stand for, by the stream's key and in Sling's order, from a dry run.

    Sling does not say which wildcard a table came from. It keeps their order, so a made-up stream goes before each.
    """
    by_name = {load.name: load for load in plan.loads if is_wildcard(load)}
    ordered = [by_name[name] for name in wildcards.narrowest_first(by_name)]
    while ordered and ordered[-1].stream not in selected:
        ordered.pop()
    if not ordered:
        return {}
    # Sling leaves a table out of a wildcard when another stream names it, even a disabled one.
    streams: dict[str, Any] = {
        load.name: {**_UNUSED, "disabled": True, "single": True} for load in plan.loads if load.name not in by_name
    }
    markers = {f"{_MARKER}{number}": load for number, load in enumerate(ordered)}
    is_api = plan.route.source.type == "api"  # Sling sorts its endpoints, and knows no made-up ones
    for marker, load in markers.items():
        streams |= {**({} if is_api else {marker: _UNUSED}), load.name: {"object": load.template}}
    config = {key: plan.config[key] for key in ("source", "target")} | {"streams": streams}
    for _ in range(2):
        lines = list(process := command.replication(config, {**_PLAIN_RUN, "SLING_DRY_RUN": "true"}))
        if not (process.returncode and wordings.LOST_RACE.search(failure_of(process))):
            break

    found: dict[str, list[str]] = {load.stream: [] for load in ordered}
    names: list[str] = []
    for line in lines:
        if not (name := started(message_of(line.raw))):
            continue
        if name in markers:
            names = found[markers[name].stream]
        elif not is_api:
            names.append(name)
        elif owner := next((load for load in ordered if wildcards.covers(load.name, name)), None):
            found[owner.stream].append(name)
    if process.returncode:
        raise SlingError(failure_of(process))
    return found


def is_wildcard(load: Load) -> bool:
    return wildcards.expands(load.name, load.settings)


def answer_of(process: kit.Process) -> dict[str, Any]:
    """Run a `sling conns` command, and give the JSON that it printed, or an empty dict."""
    answers = [line.raw for line in process if line.raw.startswith(('{"fields":', '{"error":')) and line.raw[-1] == "}"]
    return dict(json.loads(answers[-1])) if answers else {}


def failure_of(process: kit.Process) -> str:
    return process.tail().rpartition(wordings.REPORT)[2].strip() or f"exit code {process.returncode}"
