"""Copies a job's progress and log into the step's log."""

import collections
import logging
import time

from pydantic import AliasPath, Field

from rivers_airbyte.definition.reply import Reply
from rivers_airbyte.results.events import JobDetails, StreamCounts
from rivers_airbyte.run.api import Api

_LEVELS = {"error": logging.ERROR, "warn": logging.WARNING, "debug": logging.DEBUG, "trace": logging.DEBUG}


class _Progress(Reply):
    job_id: int | None = None
    streams: list[StreamCounts] = []  # noqa: RUF012


class _Event(Reply):
    message: str
    timestamp: int = 0
    level: str = "info"
    log_source: str = "airbyte"


class _Log(Reply):
    events: list[_Event] | None = Field(None, validation_alias=AliasPath("logs", "events"))
    lines: list[str] | None = Field(None, validation_alias=AliasPath("logs", "logLines"))


class Reporter:
    """Reports on one job. Nothing here can fail the sync."""

    def __init__(self, api: Api, connection_id: str, job_id: int, *, every: float, forward_logs: bool) -> None:
        self._api, self._connection_id, self._job_id = api, connection_id, job_id
        self._every, self._forward_logs = every, forward_logs
        self._started = time.monotonic()
        self._progress_due = self._log_due = self._started + every
        self._progress: dict[str, str] = {}
        self._attempt = 0
        self._forwarded: collections.Counter[int] = collections.Counter()

    def while_running(self) -> None:
        now = time.monotonic()
        if now >= self._progress_due:
            self._progress_due = now + self._every
            self._report_progress()
        if now >= self._log_due and self._forward_logs:
            # Airbyte sends the whole log each time, so a long job is asked less and less often.
            self._log_due = now + max(self._every, (now - self._started) / 10)
            self.details(retry=False)

    def details(self, *, retry: bool = True) -> JobDetails | None:
        """Fetch the job's details, and forward what is new in the logs of its attempts."""
        details = self._api.detail("jobs/get_without_logs", JobDetails, retry=retry, id=self._job_id)
        if details and self._forward_logs:
            for number in sorted(attempt.number for attempt in details.attempts if attempt.number >= self._attempt):
                log = self._api.detail(
                    "attempt/get_for_job", _Log, retry=retry, jobId=self._job_id, attemptNumber=number
                )
                if not log:
                    break
                self._forward(number, log)
        return details

    def _report_progress(self) -> None:
        api = self._api
        progress = api.detail("connections/sync_progress", _Progress, retry=False, connectionId=self._connection_id)
        for counts in progress.streams if progress and progress.job_id in (None, self._job_id) else ():
            label = counts.stream.label
            text = f"{counts.records_emitted or 0:,} records read, {counts.records_committed or 0:,} committed"
            if self._progress.get(label) != text:
                self._progress[label] = text
                api.log.info(f"{label}: {text}")

    def _forward(self, attempt: int, log: _Log) -> None:
        if attempt != self._attempt:
            self._attempt, self._forwarded = attempt, collections.Counter()
        # A position would not do: Airbyte sorts late lines into the middle, and cuts a long log.
        seen: collections.Counter[int] = collections.Counter()
        for event in log.events or [_Event(message=line) for line in log.lines or ()]:
            key = hash((event.timestamp, event.log_source, event.message))
            seen[key] += 1
            if seen[key] > self._forwarded[key]:
                text = self._api.masker.mask(f"[{event.log_source}] {event.message}")
                self._api.log.log(_LEVELS.get(event.level, logging.INFO), text)
        self._forwarded |= seen
