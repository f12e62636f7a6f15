"""Tells our job from other people's, and cancels it."""

import logging
import time
from dataclasses import dataclass

import rivers_integration_kit as kit
from rivers_airbyte.errors import AirbyteError, RequestFailed
from rivers_airbyte.results.events import AirbyteJob
from rivers_airbyte.run.api import LOG, Api, Page
from rivers_airbyte.run.server import Server

_LONGEST_WAIT = 2
_Jobs = Page[AirbyteJob]


@dataclass(frozen=True)
class OwnJob:
    """Our job. Until Airbyte has told us its id, it is the first sync after the last job that we saw."""

    server: Server
    connection_id: str
    job_id: int | None = None
    first_after: int = -1

    def cancel(self, masker: kit.Masker | None = None, log: logging.Logger = LOG) -> None:
        try:
            # The kit's sleep would end at once in a task that was cancelled.
            with Api(self.server, masker or kit.Masker(), log, _sleep_briefly) as api:
                # Airbyte cancels whatever the connection is running, so an ended job's id would hit someone else's.
                if (job := self._find(api)) and not job.ended:
                    api.call("DELETE", f"jobs/{job.job_id}", AirbyteJob)
                    log.warning(f"Cancelled Airbyte job {job.job_id}.")
        except AirbyteError as error:
            log.warning(f"The job could not be cancelled, and may still be running: {error}")

    def _find(self, api: Api) -> AirbyteJob | None:
        if self.job_id is None:
            return first_sync_after(latest_jobs(api, self.connection_id) or [], self.first_after)
        return api.call("GET", f"jobs/{self.job_id}", AirbyteJob)


def latest_jobs(api: Api, connection_id: str, *, retry: bool = True) -> list[AirbyteJob] | None:
    """The connection's last few jobs, the oldest first. None if they may not be listed."""
    query = {"connectionId": connection_id, "orderBy": "createdAt|DESC", "limit": 20}
    try:
        jobs = api.call("GET", "jobs", _Jobs, retry=retry, params=query).data
    except RequestFailed as error:
        if error.status not in (403, 404, 405):  # a gateway may let only a few kinds of request through
            raise
        return None
    return sorted(jobs, key=lambda job: job.job_id)


def first_sync_after(jobs: list[AirbyteJob], job_id: int) -> AirbyteJob | None:
    return next((job for job in jobs if job.job_id > job_id and job.job_type == "sync"), None)


def _sleep_briefly(seconds: float) -> None:
    time.sleep(min(seconds, _LONGEST_WAIT))
