"""Fetches an API's records into private files, so that they are loaded and checked as any other file is."""

import base64
import json
import sys
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rivers_sling.compat import wordings
from rivers_sling.compat.versions import SLING
from rivers_sling.definition import document
from rivers_sling.definition.connections import FILES, Endpoint, with_connections
from rivers_sling.errors import SlingError
from rivers_sling.plan import api_loads, api_records, catalogs, ties
from rivers_sling.plan.api_specs import Spec
from rivers_sling.plan.loads import Load, column_key
from rivers_sling.plan.plan import Plan
from rivers_sling.results.events import LogReader, Message, Outcome, message_of
from rivers_sling.run.command import Command
from rivers_sling.run.destination import Target

# With no sample, Sling thinks that there are no rows.
_FETCHING = {"SLING_ALLOW_EMPTY": "true", "SLING_THREADS": ""}
_MOST_RESPONSE_TEXT = 500


class Fetch:
    """The streams of one run. One Sling process reads them all, since their queues end with it.

    Args:
        loads: The streams. Others that fill their queues are fetched too, and not loaded.
        plan: Their plan.
        command: Starts Sling. It is set up for the files.
        target: Their target.

    Attributes:
        loads: The load of each stream's file, which is there after `run`.
        plan: The plan of those loads.
    """

    def __init__(self, loads: Sequence[Load], plan: Plan, command: Command, target: Target) -> None:
        self._plan, self._command, self._target = plan, command, target
        self._errors: dict[str, str] = {}
        self._rounded: set[api_records.Rounded] = set()
        self._saw_response = False
        self._spec = Spec({})
        try:
            self._spec = _read_spec(str(plan.route.source.options.get("spec") or ""))
        except ValueError as error:
            self._errors = dict.fromkeys((load.name for load in loads), str(error))
        self._streams = {load.name: load for load in api_loads.with_feeders(loads, self._spec, plan)}
        self._unselected = self._streams.keys() - {load.name for load in loads}
        self._streams |= self._each(lambda load: api_loads.with_spec(load, self._spec, plan, command.version))
        self._files = {name: command.new_folder() / "records.jsonl" for name in self._streams}
        self.loads = [
            api_loads.from_file(self._streams[one.name], str(self._files[one.name]), plan.route) for one in loads
        ]
        self.plan = api_loads.plan_of_files(plan)
        command.env = with_connections(command.env, [FILES]) | api_loads.FORCED
        # Sling adds this column to the rows of a file. A snapshot needs it, and the setting is for all streams.
        if all(load.mode != "snapshot" for load in (*plan.loads, *self._streams.values())):
            command.default("SLING_LOADED_AT_COLUMN", "false")

    def run(self, show: Callable[[Message, str], None]) -> tuple[list[Load], list[Outcome]]:
        """Returns the loads whose files are ready, and the failures of the others.

        Args:
            show: Gets each message of Sling's, and the name of the load that it is about.
        """
        synced = self._each(self._sync_values)
        names = {load.endpoint: load.name for load in self.loads}
        fetched = self._fetch(synced, lambda message, stream: show(message, names.get(stream, ""))) if synced else {}
        texts = self._each(lambda load: self._write_rows(load, fetched[load.name]))
        for _ in self._streams:  # a queue may feed the next
            self._each(self._refuse_short_queue)
        ready = [one for one in self.loads if one.endpoint not in self._errors]
        failures = [Outcome(names[name], error) for name, error in self._errors.items() if name in names]
        return [api_loads.fetched(load, texts[load.endpoint]) for load in ready], failures

    def _each(self, step: Callable[[Load], Any]) -> dict[str, Any]:
        done = {}
        for name, load in self._streams.items():
            try:
                if name not in self._errors:
                    done[name] = step(load)
            except (ValueError, SlingError) as error:
                self._errors[name] = str(error)
        return done

    def _sync_values(self, load: Load) -> dict[str, Any]:
        if load.name in self._unselected:  # its table may be ahead of those that read its queue
            return {}
        if load.mode == "incremental" and not load.primary_key:
            self._refuse_repeated_queue(load)
        route, values = self._plan.route, dict[str, Any]()
        wanted, table = api_loads.sync_columns(load, self._spec, self._plan), load.table_today(route)
        stored = self._target.columns([table])[table] if wanted and table else {}
        for key, name in wanted.items() if stored else ():
            if not (column := stored.get(column_key(name))):
                raise ValueError(
                    f"{table} has no column {name}, whose highest value is the sync key {key}. Check its `select` and "
                    "`flatten`, and load it once in mode full-refresh."
                )
            path, spelled = catalogs.spelled(column, route.target.type)
            for row in self._target.rows(f"select max({spelled}) as highest from {path}"):
                if (highest := next(iter(ties.of_source(row).values()))) is not None:
                    values[key] = api_loads.sync_value(highest, column)
        return values

    def _fetch(self, synced: dict[str, Any], show: Callable[[Message, str], None]) -> dict[str, Outcome]:
        command, source, config = self._command, self._plan.route.source, self._plan.config
        (spec := command.new_folder() / "spec.yaml").write_bytes(document.dump(self._spec.for_sling(synced)))
        env = with_connections(_FETCHING, [Endpoint(source.name, {**source.properties, "spec": f"file://{spec}"})])
        streams = {name: api_loads.fetching(self._streams[name], str(command.new_folder())) for name in synced}
        own = {"source": source.name, "target": FILES.name, "env": self.plan.config["env"]}
        if start := (config.get("hooks") or {}).get("start"):
            own["hooks"] = {"start": start}
        process = command.replication(own | {"streams": streams}, env)
        process.max_line = sys.maxsize  # a response is one line
        reader, outcomes = LogReader(list(streams), command.version), list[Outcome]()
        http_errors: dict[str, str] = {}
        for line in process:
            message = message_of(line.raw)
            if message.text.startswith(wordings.RESPONSE):
                self._saw_response = True
                status, _, body = message.text.removeprefix(wordings.RESPONSE).partition(" ")
                self._rounded.update(api_records.rounded_in(body))
                if status.startswith(("4", "5")):  # a secret that was cut in two would not be masked
                    http_errors[reader.stream] = f"HTTP {status} {command.mask(body)[:_MOST_RESPONSE_TEXT]}".strip()
                continue
            outcomes += filter(None, [reader.read(message, time.monotonic())])
            if not message.text.startswith(wordings.ASKS_FOR_STATE):
                show(message, reader.stream)
        for outcome in reader.finish(process.returncode):
            if outcome.error:
                error = "\n".join(filter(None, (outcome.error, reader.problem)))
                outcome.error = _with_reason(error, http_errors.get(outcome.name), source.name, outcome.name)
            outcomes.append(outcome)
        return {outcome.name: outcome for outcome in outcomes}

    def _write_rows(self, load: Load, fetched: Outcome) -> frozenset[str] | None:
        """Returns the columns of text, or None for no rows."""
        if fetched.error:
            raise SlingError(fetched.error)
        rows, count = api_records.Rows(load, self._rounded), 0
        raw = Path(str(fetched.object).removeprefix("file://"))
        with self._files[load.name].open("w", encoding="utf-8") as file:
            if fetched.rows and raw.is_file():
                with raw.open("rb") as lines:
                    for line in lines:
                        if isinstance(record := json.loads(line).get("data"), str):
                            file.write(rows.line(record))
                            count += 1
                file.write(rows.empty_lines())
                raw.unlink()
        if count != (fetched.rows or 0) or (count and not self._saw_response):
            raise ValueError(str(SLING.lapsed("see an API's records as they were sent", self._command.version())))
        return frozenset(rows.texts) if count else None

    def _refuse_short_queue(self, load: Load) -> None:
        if failed := next((name for name in self._errors if self._spec.feeds(name, load.name)), None):
            why = f": {self._errors[failed]}" if failed in self._unselected else "."
            raise ValueError(f"It reads a queue from {failed}, which failed{why}")

    def _refuse_repeated_queue(self, load: Load) -> None:
        for feeder in api_loads.with_feeders([load], self._spec, self._plan):
            if feeder.name in self._unselected and api_loads.sync_columns(
                self._streams[feeder.name], self._spec, self._plan
            ):
                raise ValueError(
                    f"Its queue comes from {feeder.name}, which is not in this run and so is read from its start. "
                    "Give this stream a `primary_key`, so that it does not append the same rows again."
                )


def _with_reason(error: str, http_error: str | None, connection: str, endpoint: str) -> str:
    if not wordings.NO_REASON.search(error):
        return error
    if http_error:
        return f"The fetch failed. The API's last error was {http_error}\n{error}"
    return (
        "The fetch failed, and Sling does not say why. The API may be out of reach, or the spec may not fit its "
        f"response. Try `sling run --src-conn {connection} --src-stream {endpoint} --stdout`.\n{error}"
    )


def _read_spec(place: str) -> Spec:
    fix = "Save the API's spec as a file, and give the connection `spec: file://PATH`."
    if place.startswith("file://"):
        fix = "Correct the file, or its path in the connection's `spec`."
    try:
        if place.startswith(("http://", "https://")):
            with urllib.request.urlopen(_request(place), timeout=60) as response:
                content = document.parse(response.read(document.MAX_BYTES))
        elif place.startswith("file://"):
            content = document.read(Path(place.removeprefix("file://")))
        else:
            raise ValueError("it is neither a file:// nor an http(s):// address")
    except (OSError, ValueError) as error:
        raise ValueError(f"The spec {place} cannot be read: {error}. {fix}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{place} is not a spec. {fix}")
    return Spec(content)


def _request(url: str) -> urllib.request.Request:
    """Sling logs in with the user and password of an address, which urllib would take for part of the host."""
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        pair = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    return request
