"""Has Airbyte empty one stream's table and forget its cursor."""

from pydantic import AliasPath, Field

from rivers_airbyte.definition.connection import AirbyteStream
from rivers_airbyte.errors import AirbyteError, RequestFailed
from rivers_airbyte.results.events import AirbyteJob, JobDetails
from rivers_airbyte.run.api import Api
from rivers_airbyte.run.cancellation import latest_jobs
from rivers_airbyte.run.server import Settings
from rivers_airbyte.run.sync_job import Sync


class _Started(JobDetails):
    job_id: int = Field(validation_alias=AliasPath("job", "id"))
    status: str = Field(validation_alias=AliasPath("job", "status"))


class Clear(Sync):
    """Its job is never cancelled, which could leave a table empty and its cursor where it was."""

    def __init__(self, api: Api, settings: Settings, connection_id: str, stream: AirbyteStream) -> None:
        super().__init__(api, settings, connection_id)
        self._stream = stream

    def _start(self) -> AirbyteJob:
        self._wait_until_idle()
        namespace = {"streamNamespace": self._stream.namespace} if self._stream.namespace else {}
        body = {"connectionId": self._connection_id, "streams": [{"streamName": self._stream.name, **namespace}]}
        try:
            started = self._api.command("connections/clear/stream", _Started, **body)
        except RequestFailed as error:
            self.unconfirmed = error.maybe_done
            raise
        if self._stream.key not in [stream.key for stream in started.cleared or ()]:
            self.unconfirmed = True
            raise AirbyteError(f"Airbyte answered with job {started.job_id}, which does not clear this stream.")
        return AirbyteJob(job_id=started.job_id, status=started.status, job_type="clear")

    def _wait_until_idle(self) -> None:
        """Airbyte would cancel a running job for the clear."""
        while (jobs := latest_jobs(self._api, self._connection_id)) is not None:
            if not (running := next((job for job in jobs if not job.ended), None)):
                return
            self._api.log.info(f"Waiting for Airbyte job {running.job_id}, a {running.job_type}, before the clear.")
            self._wait(running, lambda: None)
        raise AirbyteError("Airbyte refused to list the jobs, so a clear could cancel a sync that is running.")
