"""Gives each output its verdict, from what Airbyte says about the job."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import rivers as rs

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import AirbyteConnection, StreamKey
from rivers_airbyte.definition.outputs import Definition
from rivers_airbyte.plan import Plan
from rivers_airbyte.results import metadata
from rivers_airbyte.results.events import JobDetails, SyncReport


@dataclass(frozen=True)
class Verdicts:
    """`live` is the connection as it was just before the sync."""

    ledger: kit.Ledger
    definition: Definition
    live: AirbyteConnection
    plan: Plan

    def succeeded(
        self, report: SyncReport, columns: Mapping[StreamKey, Sequence[kit.Column]]
    ) -> Iterator[rs.Materialization]:
        ledger, details = self.ledger, report.details
        # The job's own list counts: it may have started before the connection was last edited.
        synced = {stream.key for stream in (details and details.streams) or self.live.streams}
        counts = {each.stream.key: each for each in (details and details.counts) or ()}
        shared = metadata.of_job(report, self.definition.connection.connection_id, self.plan.note)
        for output, stream in self.plan.streams.items():
            if stream.key not in synced:
                ledger.failed(output, f"Airbyte job {report.job.job_id} did not include the stream {stream.label}.")
                continue
            table = self.definition.tables[output]
            # Airbyte counts and describes only a stream's own table.
            own = None if table.derived else counts.get(stream.key)
            schema = table.columns or (() if table.derived else columns.get(stream.key, ()))
            if own and own.records_rejected:
                ledger.log.warning(f"{output}: the destination rejected {own.records_rejected:,} records.")
            yield ledger.written(output, metadata.of_stream(stream, own, schema) | shared)

    def failed(self, details: JobDetails | None) -> None:
        """A job has failed, or nobody knows how it ended."""
        known = details and details.counts is not None
        committed = {each.stream.key for each in (details and details.counts) or () if each.records_committed}
        # Such a stream has no cursor that would keep a retry from adding its rows again. A retry syncs every stream.
        appending = [stream for stream in self.live.streams if stream.sync_mode == "full_refresh_append"]
        if labels := ", ".join(stream.label for stream in appending if stream.key in committed or not known):
            for output in self.ledger.pending:
                self.ledger.failed(output, f"the job may have appended rows of {labels}.", retry=False)
