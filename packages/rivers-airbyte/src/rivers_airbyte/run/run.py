"""Runs a step's sync, and turns what Airbyte says into results."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import AirbyteConnection, StreamKey
from rivers_airbyte.errors import AirbyteError, RequestFailed
from rivers_airbyte.plan import RELOAD, Definition, plan
from rivers_airbyte.results.events import AirbyteJob, StreamCounts
from rivers_airbyte.run.api import Api, segment
from rivers_airbyte.run.catalog import fetch_columns
from rivers_airbyte.run.server import Settings, server_of
from rivers_airbyte.run.sync_job import Sync


def fetch_connection(api: Api, connection_id: str, *, retry: bool = True) -> AirbyteConnection:
    return api.call("GET", f"connections/{segment(connection_id)}", AirbyteConnection, retry=retry)


def sync_connection(api: Api, settings: Settings, connection_id: str) -> AirbyteJob:
    def link(job_id: int) -> str:
        workspace_id = None
        with contextlib.suppress(RequestFailed):
            workspace_id = fetch_connection(api, connection_id, retry=False).workspace_id
        return api.masker.mask(api.server.job_link(workspace_id, connection_id, job_id))

    return Sync(api, settings, connection_id).run(link)


def sync_outputs(
    settings: Settings, context: kit.Context, definition: Definition
) -> Generator[rs.Materialization, None, None]:
    title = f"The Airbyte connection {definition.connection.name!r} did not write these outputs:"
    with (
        kit.Ledger(context, context.output_selection, title=title, error=AirbyteError) as ledger,
        Api(server_of(settings, ledger.masker), ledger.masker, ledger.log) as api,
    ):
        try:
            yield from _sync(api, settings, ledger, definition)
        except AirbyteError as error:
            ledger.unreported = "no sync succeeded"
            ledger.problem(str(error), error)


def _sync(api: Api, settings: Settings, ledger: kit.Ledger, definition: Definition) -> Iterator[rs.Materialization]:
    connection_id = definition.connection.connection_id
    live = fetch_connection(api, connection_id)
    if live.status != "active":
        raise AirbyteError(f"The connection is {live.status}, and Airbyte syncs only active ones.")
    planned = plan(definition, ledger.pending, live)
    for output, reason in planned.refused.items():
        ledger.failed(output, reason)
    if not planned.streams:
        return
    whole = _note_other_streams(ledger, definition, live, {stream.key for stream in planned.streams.values()})

    link = functools.partial(api.server.job_link, live.workspace_id, connection_id)
    sync = Sync(api, settings, connection_id)
    try:
        job = sync.run(link)
    except AirbyteError:
        if sync.job or sync.unconfirmed:
            _forbid_doubling(ledger, live, sync)
        raise

    # The job's own list counts: it may have started before the connection was last edited.
    synced = {stream.key for stream in (sync.details and sync.details.streams) or live.streams}
    counts, columns = _counts(sync), fetch_columns(api, connection_id) or {}
    shared = {
        "airbyte/job_id": job.job_id,
        "airbyte/connection_id": connection_id,
        "airbyte/job_url": rs.MetadataValue.url(link(job.job_id)),
        "airbyte/joined_running_job": sync.joined or None,
        "airbyte/note": whole,
    }
    for output, stream in planned.streams.items():
        if stream.key not in synced:
            ledger.failed(output, f"Airbyte job {job.job_id} did not include the stream {stream.label}.")
            continue
        target = definition.targets[output]
        # Airbyte counts and describes only a stream's own table.
        own = None if target.derived else counts.get(stream.key)
        schema = target.columns or (not target.derived and columns.get(stream.key))
        if own and own.records_rejected:
            ledger.log.warning(f"{output}: the destination rejected {own.records_rejected:,} records.")
        metadata = {"airbyte/stream": stream.label, **_count_metadata(own), **shared}
        yield ledger.written(output, metadata | {"rivers/schema": kit.column_schema(schema) if schema else None})


def _note_other_streams(
    ledger: kit.Ledger, definition: Definition, live: AirbyteConnection, selected: set[StreamKey]
) -> str | None:
    others = [stream for stream in live.streams if stream.key not in selected]
    if not others:
        return None
    defined = {target.stream.key for target in definition.targets.values()}
    if definition.connection.destination_id and (new := [s.label for s in others if s.key not in defined]):
        ledger.log.warning(f"These streams of the connection have no output: {', '.join(new)}. {RELOAD}")
    note = f"Airbyte syncs the whole connection: {len(live.streams)} streams, for {len(selected)} selected."
    ledger.log.info(f"{note} It also writes: {', '.join(stream.label for stream in others)}")
    return note


def _forbid_doubling(ledger: kit.Ledger, live: AirbyteConnection, sync: Sync) -> None:
    """A stream that appends all its rows in each sync has no cursor that would keep a retry from adding them again."""
    known = sync.details and sync.details.counts is not None
    committed = {key for key, counts in _counts(sync).items() if counts.records_committed}
    # Not only the selected streams: a retry syncs them all.
    appending = [stream for stream in live.streams if stream.sync_mode == "full_refresh_append"]
    if labels := ", ".join(stream.label for stream in appending if stream.key in committed or not known):
        for output in ledger.pending:
            ledger.failed(output, f"the job may have appended rows of {labels}.", retry=False)


def _counts(sync: Sync) -> dict[StreamKey, StreamCounts]:
    return {counts.stream.key: counts for counts in (sync.details and sync.details.counts) or ()}


def _count_metadata(counts: StreamCounts | None) -> dict[str, Any]:
    if not counts:
        return {}
    size = counts.bytes_committed
    return {
        "airbyte/records_committed": counts.records_committed,
        "airbyte/bytes_committed": None if size is None else rs.MetadataValue.bytes(size),
        "airbyte/records_rejected": counts.records_rejected or None,
    }
