"""One sync of a connection: start exactly one job, wait for it, and cancel it only if it is ours."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from typing import TypeVar

import rivers_integration_kit as kit
from rivers_airbyte.errors import AirbyteError, AirbyteTimeout, RequestFailed
from rivers_airbyte.results.events import AirbyteJob, JobDetails
from rivers_airbyte.run.api import Api
from rivers_airbyte.run.cancellation import OwnJob, first_sync_after, latest_jobs
from rivers_airbyte.run.job_log import Reporter
from rivers_airbyte.run.server import Settings

T = TypeVar("T")

_FIRST_POLL = 0.2


class Sync:
    """Plain blocking code. Its waits are the kit's, so that `kit.Iteration` makes it async.

    Args:
        join: A sync that is already running will do. Otherwise it is waited out, and a new one follows.
        check_last: Gets the connection's last few jobs, if all have ended, before a new one is started. It may raise.

    Attributes:
        job: The job, once there is one.
        details: What the configuration API says about it, once it has ended.
        joined: Someone else started the job.
        previous: The id of the job before it, if it is ours and the jobs could be listed.
        unconfirmed: A request to start a job got no clear answer, so it may have started one.
    """

    def __init__(
        self,
        api: Api,
        settings: Settings,
        connection_id: str,
        *,
        join: bool = True,
        check_last: Callable[[list[AirbyteJob]], None] = lambda jobs: None,
    ) -> None:
        self._join, self._check_last = join, check_last
        self.job: AirbyteJob | None = None
        self.details: JobDetails | None = None
        self.joined = self.unconfirmed = False
        self.previous: int | None = None
        self._api, self._settings, self._connection_id = api, settings, connection_id
        self._limit = "timeout" if api.limit.remaining < _or_never(settings.poll_timeout) else "poll_timeout"
        self._deadline = time.monotonic() + min(api.limit.remaining, _or_never(settings.poll_timeout))
        self._guard = contextlib.ExitStack()
        self._ours: OwnJob | None = None

    def run(self, link: Callable[[int], str]) -> AirbyteJob:
        """Return the job once it has succeeded. `link` gives the address of a job, for errors."""
        with self._guard:
            try:
                job = self.job = self._start()
                verb = "Waiting for the running" if self.joined else "Found the new" if self.unconfirmed else "Started"
                self._api.log.info(f"{verb} Airbyte job {job.job_id} of connection {self._connection_id}.")
                reporter = self._reporter(job)
                job = self.job = self._wait(job, reporter.while_running)
            except BaseException as error:
                # A request that failed says nothing about the job, which may be healthy.
                if self._ours and (isinstance(error, AirbyteTimeout) or not isinstance(error, AirbyteError)):
                    self._ours.cancel(self._api.masker, self._api.log)
                if self.job and isinstance(error, AirbyteError):
                    error.args = (f"{error}\nSee {link(self.job.job_id)}",)
                raise
        self.details = reporter.details()
        if job.status != "succeeded":
            reasons = self.details.reasons if self.details else ["The reason could not be fetched."]
            ending = f"Airbyte job {job.job_id} of connection {self._connection_id} ended with status {job.status!r}."
            raise AirbyteError(self._api.masker.mask("\n".join([ending, f"See {link(job.job_id)}", *reasons])))
        return job

    def _reporter(self, job: AirbyteJob) -> Reporter:
        every, logs = self._settings.poll_interval, self._settings.forward_logs
        return Reporter(self._api, self._connection_id, job.job_id, every=every, forward_logs=logs)

    def _start(self) -> AirbyteJob:
        while True:
            job, theirs = self._request_job()
            # A reset empties tables, and a refresh covers only some. Neither is the sync that was asked for.
            if not theirs or (self._join and job.job_type == "sync"):
                self.joined = theirs
                return job
            self._api.log.info(f"Waiting for Airbyte job {job.job_id}, a {job.job_type}, before the sync.")
            self.unconfirmed = False
            self._wait(job, lambda: None)

    def _request_job(self) -> tuple[AirbyteJob, bool]:
        """The job that is under way after asking for one, and whether it was there before."""
        api, server, connection_id = self._api, self._api.server, self._connection_id
        jobs = latest_jobs(api, connection_id)
        failures = 0
        while True:
            if not api.limit.remaining:
                raise AirbyteTimeout(f"No Airbyte job had started after {self._settings.timeout:g} s (timeout).")
            before = jobs[-1].job_id if jobs else -1
            if jobs is not None and all(job.ended for job in jobs):
                self._check_last(jobs)
                self._own(OwnJob(server, connection_id, first_after=before))
            try:
                body = {"connectionId": connection_id, "jobType": "sync"}
                started = api.call("POST", "jobs", AirbyteJob, retry=False, json=body)
            except RequestFailed as error:
                failure = error
            else:
                # While a job is queued, Airbyte answers with that job, whoever started it.
                theirs = started.job_id <= before
                maybe_theirs = theirs or (jobs is None and started.status == "queued")
                self._own(None if maybe_theirs else OwnJob(server, connection_id, started.job_id))
                self.unconfirmed = False
                # After a failure, the list may be too old to tell.
                self.previous = before if jobs and not (theirs or failures) else None
                return started, theirs
            # A job that appears from now on could be a scheduled one, so it is never cancelled.
            self._own(None)
            busy = failure.status == 409 and any(sign in str(failure) for sign in ("already running", "try-again"))
            if not (busy or failure.transient):
                raise failure
            failures += 1
            self.unconfirmed |= failure.maybe_done
            if not busy:
                kit.sleep(min(max(failure.retry_after, server.request_retry_delay), api.limit.remaining))
            if busy or self.unconfirmed:
                earlier, jobs = jobs, self._patiently(lambda: latest_jobs(api, connection_id, retry=False))
                if self.unconfirmed and (earlier is None or jobs is None):
                    raise AirbyteError(f"A job may have started, but Airbyte refused to list the jobs. {failure}")
                if self.unconfirmed and (new := first_sync_after(jobs or [], before)):
                    return new, False
            if busy and (running := next((job for job in jobs or () if not job.ended), None)):
                return running, True
            if failures > server.request_max_retries + busy:  # the job in the way may just have ended
                raise failure
            if busy:
                kit.sleep(server.request_retry_delay)

    def _wait(self, job: AirbyteJob, report: Callable[[], None]) -> AirbyteJob:
        started, status = time.monotonic(), job.status
        look = functools.partial(self._api.call, "GET", f"jobs/{job.job_id}", AirbyteJob, retry=False)
        while not job.ended:
            self._pause(started)
            job = self._patiently(look)
            if job.status != status:
                status = job.status
                self._api.log.info(f"Airbyte job {job.job_id}: {status}")
            if job.ended:
                break
            if time.monotonic() >= self._deadline:
                limit = getattr(self._settings, self._limit)
                raise AirbyteTimeout(f"Airbyte job {job.job_id} did not finish within {limit:g} s ({self._limit}).")
            report()
        return job

    def _pause(self, since: float, at_least: float = 0) -> None:
        """Wait for a quarter of the time so far: a short job is noticed soon, and a long one costs few requests."""
        now = time.monotonic()
        delay = min(self._settings.poll_interval, max(_FIRST_POLL, (now - since) / 4))
        kit.sleep(max(0, min(max(delay, at_least), self._deadline - now)))

    def _patiently(self, look: Callable[[], T]) -> T:
        """Look until Airbyte answers."""
        started, warned = time.monotonic(), False
        give_up = min(self._deadline, started + _or_never(self._settings.outage_timeout))
        while True:
            try:
                return look()
            except RequestFailed as error:
                failure = error
            if failure.transient and not warned:
                warned = True
                self._api.log.warning(f"Airbyte does not answer. Still trying: {failure}")
            if failure.transient:
                self._pause(started, max(failure.retry_after, self._settings.request_retry_delay))
            if not failure.transient or time.monotonic() >= give_up:
                limit = self._limit if give_up == self._deadline else "outage_timeout"
                when = f" before {limit} passed" if failure.transient else ""
                raise AirbyteError(
                    f"Airbyte did not say how the job is doing{when}. It was not cancelled, and may still be running: "
                    f"{failure}"
                )

    def _own(self, job: OwnJob | None) -> None:
        """Say which job to cancel if the wait is interrupted, or this process is killed."""
        with self._guard.pop_all():
            self._ours = job if self._settings.cancel_on_interrupt else None
            if self._ours:
                self._guard.enter_context(kit.if_orphaned(self._ours.cancel))


def _or_never(seconds: float | None) -> float:
    return math.inf if seconds is None else seconds
