"""What Airbyte says about a job."""

import collections
import functools
from dataclasses import dataclass

from pydantic import AliasPath, Field

from rivers_airbyte.definition.connection import AirbyteStream, StreamKey
from rivers_airbyte.definition.reply import Reply


class AirbyteJob(Reply):
    """A job, as Airbyte last showed it.

    Attributes:
        job_id: Its id.
        status: It ends as `"succeeded"`, `"failed"` or `"cancelled"`.
        rows_synced: The records that it committed, in all streams.
        bytes_synced: Their size.
        job_type: `"sync"`, `"refresh"`, `"reset"` or `"clear"`.
    """

    job_id: int
    status: str
    rows_synced: int | None = None
    bytes_synced: int | None = None
    job_type: str = "sync"

    @property
    def ended(self) -> bool:
        # `incomplete` is not an end: Airbyte makes another attempt.
        return self.status in ("succeeded", "failed", "cancelled")


class StreamCounts(Reply):
    stream_name: str
    stream_namespace: str | None = None
    records_emitted: int | None = None
    records_committed: int | None = None
    records_rejected: int | None = None
    bytes_committed: int | None = None

    @property
    def stream(self) -> AirbyteStream:
        return AirbyteStream(name=self.stream_name, namespace=self.stream_namespace)


class _Failure(Reply):
    failure_origin: str | None = None
    external_message: str | None = None
    internal_message: str | None = None
    stream_descriptor: AirbyteStream | None = None

    def __str__(self) -> str:
        where = [self.failure_origin, f"stream {self.stream_descriptor.label}" if self.stream_descriptor else None]
        # The external message is often only "Something went wrong".
        what = dict.fromkeys(filter(None, (self.external_message, self.internal_message)))
        return f"{', '.join(filter(None, where)) or 'Airbyte'}: {' | '.join(what) or 'no message'}"


class _AttemptCounts(StreamCounts):
    records_committed: int | None = Field(None, validation_alias=AliasPath("stats", "recordsCommitted"))


class _Attempt(Reply):
    number: int = Field(validation_alias=AliasPath("attempt", "id"))
    failures: list[_Failure] = Field([], validation_alias=AliasPath("attempt", "failureSummary", "failures"))
    counts: list[_AttemptCounts] | None = Field(None, validation_alias=AliasPath("attempt", "streamStats"))


class JobDetails(Reply):
    """What the configuration API adds."""

    streams: list[AirbyteStream] | None = Field(None, validation_alias=AliasPath("job", "enabledStreams"))
    counts: list[StreamCounts] | None = Field(None, validation_alias=AliasPath("job", "streamAggregatedStats"))
    cleared: list[AirbyteStream] | None = Field(
        None, validation_alias=AliasPath("job", "resetConfig", "streamsToReset")
    )
    attempts: list[_Attempt] = []  # noqa: RUF012

    @property
    def committed(self) -> collections.Counter[StreamKey]:
        """The records of all attempts. For a full refresh that started again, `counts` has only the last attempt's."""
        of_attempts: collections.Counter[StreamKey] = collections.Counter()
        for counts in (each for attempt in self.attempts for each in attempt.counts or ()):
            of_attempts[counts.stream.key] += counts.records_committed or 0
        totals = {each.stream.key: each.records_committed or 0 for each in self.counts or ()}
        return of_attempts | collections.Counter(totals)

    @functools.cached_property
    def silent(self) -> set[StreamKey]:
        """The streams that are said to have sent no record."""
        counts = self.counts or ()
        return {each.stream.key for each in counts if each.records_emitted == 0 and not each.records_committed}

    @property
    def reasons(self) -> list[str]:
        """Why its attempts failed, the latest first."""
        latest_first = sorted(self.attempts, key=lambda attempt: -attempt.number)
        return list(dict.fromkeys(str(failure) for attempt in latest_first for failure in attempt.failures))


@dataclass(frozen=True)
class SyncReport:
    """A sync that has succeeded.

    Attributes:
        details: None without the configuration API.
        joined: Someone else started the job.
        link: The job's page.
        previous: The id of the connection's job before this one, if that is known.
        lacks_details: The resource has a configuration API, which did not give them.
        may_have_rejected: They are lacking, and the destination may be of a kind that rejects records.
    """

    job: AirbyteJob
    details: JobDetails | None
    joined: bool
    link: str
    previous: int | None = None
    lacks_details: bool = False
    may_have_rejected: bool = False

    def sent_nothing(self, stream: AirbyteStream) -> bool:
        """Certainly so. A full refresh that sends nothing empties its table, and a failed attempt may not count all."""
        if not (
            self.details and len(self.details.attempts) == 1 and (stream.sync_mode or "").startswith("incremental")
        ):
            return False
        return stream.key in self.details.silent
