"""Gives each output its verdict, from what Airbyte says about the job."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import APPENDS_ALL, AirbyteConnection, AirbyteStream, StreamKey, labels
from rivers_airbyte.definition.outputs import Definition
from rivers_airbyte.plan import Plan
from rivers_airbyte.results import metadata
from rivers_airbyte.results.events import JobDetails, SyncReport

_LAST_JOB = "airbyte/job"


@dataclass(frozen=True)
class Verdicts:
    """`live` is the connection as it was just before the sync. The journal has each output's last recorded job."""

    ledger: kit.Ledger
    journal: kit.Journal
    definition: Definition
    live: AirbyteConnection
    plan: Plan

    def succeeded(self, report: SyncReport, columns: Mapping[StreamKey, Sequence[kit.Column]]) -> Iterator[kit.Result]:
        ledger, details = self.ledger, report.details
        # The job's own list counts: it may have started before the connection was last edited.
        synced = {stream.key for stream in (details and details.streams) or self.live.streams}
        counts = {each.stream.key: each for each in (details and details.counts) or ()}
        committed = details.committed if details else {}
        shared = metadata.of_job(report, self.definition.connection.connection_id, self.plan.note)
        for output, stream in self.plan.streams.items():
            if stream.key not in synced:
                ledger.failed(output, f"Airbyte job {report.job.job_id} did not include the stream {stream.label}.")
                continue
            if doubt := _doubt(report, stream):
                reason = (
                    f"Airbyte job {report.job.job_id} succeeded, but the configuration API did not say whether "
                    f"{doubt}. See {report.link}. To go without that check, give the resource "
                    'configuration_api_url="".'
                )
                ledger.failed(output, reason, retry=False)
                continue
            kept = (counts[stream.key].records_committed or 0) if stream.key in counts else None
            if stream.sync_mode == APPENDS_ALL and kept is not None and (twice := committed.get(stream.key, 0) - kept):
                reason = (
                    f"Airbyte job {report.job.job_id} appended {twice:,} rows of {stream.label}, and then read the "
                    "stream again from its start. Remove the rows that are there twice."
                )
                ledger.failed(output, reason, bad_data=True, retry=False)
                continue
            table = self.definition.tables[output]
            # Airbyte counts and describes only a stream's own table.
            own = None if table.derived else counts.get(stream.key)
            synced_columns = () if table.derived else columns.get(stream.key, ())
            if stream.key in counts and (rejected := counts[stream.key].records_rejected):
                reason = f"the destination rejected {rejected:,} records of {stream.label}. See {report.link}"
                ledger.failed(output, reason, retry=False)  # another sync would succeed, and still lack them
                continue
            facts = shared | metadata.of_stream(stream, own, table.columns, ledger.masker)
            # Any job in between may have changed the table: a scheduled one, a reset, or one for other outputs.
            same = report.sent_nothing(stream) and self.journal.read(output, _LAST_JOB) == (report.previous or -1)
            rows = own.records_committed if own else None
            result = ledger.written(output, facts, rows_written=rows, columns=synced_columns, changed=not same)
            self.journal.write(output, _LAST_JOB, report.job.job_id)
            yield result

    def failed(self, details: JobDetails | None) -> None:
        """A job has failed, or nobody knows how it ended."""
        # Not only the selected streams: a retry syncs them all.
        if not (appended := half_appended(self.live, details)):
            return
        known = details.committed if details else {}
        for output, stream in self.plan.streams.items():
            reason = f"the job may have appended rows of {labels(appended)}."
            self.ledger.failed(output, reason, bad_data=stream in appended and stream.key in known, retry=False)


def _doubt(report: SyncReport, stream: AirbyteStream) -> str | None:
    """What may have gone wrong in a job that succeeded, and could not be checked."""
    if stream.sync_mode == APPENDS_ALL and report.lacks_details:
        return f"it took several attempts, each of which would have appended {stream.label}"
    return f"the destination rejected records of {stream.label}" if report.may_have_rejected else None


def half_appended(connection: AirbyteConnection, details: JobDetails | None) -> list[AirbyteStream]:
    """The streams of which a failed job may have left rows, and that have no cursor to keep them from coming again."""
    appending = [stream for stream in connection.streams if stream.sync_mode == APPENDS_ALL]
    if not details or details.counts is None:
        return appending
    committed = details.committed
    return [stream for stream in appending if committed[stream.key]]
