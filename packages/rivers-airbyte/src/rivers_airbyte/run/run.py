"""Runs a sync, for a step or by itself."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import AirbyteConnection, AirbyteDestination, labels
from rivers_airbyte.definition.outputs import Definition
from rivers_airbyte.definition.step import CLEAR
from rivers_airbyte.definition.tables import is_database
from rivers_airbyte.errors import AirbyteError, RequestFailed
from rivers_airbyte.plan import RELOAD, plan
from rivers_airbyte.results.events import AirbyteJob, JobDetails, SyncReport
from rivers_airbyte.results.verdicts import Verdicts, half_appended
from rivers_airbyte.run.api import Api, segment
from rivers_airbyte.run.catalog import fetch_columns
from rivers_airbyte.run.clear_job import Clear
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


@dataclass(frozen=True)
class Run:
    """One sync for a step's selected outputs."""

    settings: Settings
    context: kit.Context
    definition: Definition

    def results(self) -> Generator[kit.Result, None, None]:
        title = f"The Airbyte connection {self.definition.connection.name!r} did not write these outputs:"
        with (
            kit.Ledger(self.context, self.context.output_selection, title=title, error=AirbyteError) as ledger,
            Api(
                server_of(self.settings, ledger.masker), ledger.masker, ledger.log, timeout=self.settings.timeout
            ) as api,
        ):
            try:
                yield from self._sync(api, ledger)
            except AirbyteError as error:
                ledger.unreported = "no sync succeeded"
                ledger.problem(str(error), error)

    def _sync(self, api: Api, ledger: kit.Ledger) -> Iterator[kit.Result]:
        connection_id = self.definition.connection.connection_id
        live = fetch_connection(api, connection_id)
        if live.status != "active":
            raise AirbyteError(f"The connection is {live.status}, and Airbyte syncs only active ones.")
        planned = plan(self.definition, ledger.pending, live)
        for output, reason in planned.refused.items():
            ledger.failed(output, reason, changed=bool(planned.streams))
        if not planned.streams:
            return
        link = functools.partial(api.server.job_link, live.workspace_id, connection_id)
        if kit.action_of(self.context) == CLEAR.name:
            for output, stream in planned.streams.items():
                yield _clear(Clear(api, self.settings, connection_id, stream), ledger, output, connection_id, link)
            return
        # A new sync goes on from the cursors, or overwrites. Only a full refresh that appends would come twice.
        if not half_appended(live, None):
            ledger.repeatable(planned.streams)
        if planned.unknown:
            ledger.log.warning(f"These streams of the connection have no output: {labels(planned.unknown)}. {RELOAD}")
        if planned.others:
            ledger.log.info(f"{planned.note} It also writes: {labels(planned.others)}")

        verdicts = Verdicts(ledger, kit.Journal(self.context), self.definition, live, planned)
        check = functools.partial(_refuse_after_half_an_append, api, live)
        sync = Sync(api, self.settings, connection_id, join=not self.definition.has_deps, check_last=check)
        try:
            job = sync.run(link)
        except AirbyteError:
            if sync.job or sync.unconfirmed:
                verdicts.failed(sync.details)
            raise
        lacks_details = bool(api.server.configuration_api_url) and not sync.details
        may_have_rejected = lacks_details and _may_reject(api, live)
        report = SyncReport(
            job, sync.details, sync.joined, link(job.job_id), sync.previous, lacks_details, may_have_rejected
        )
        yield from verdicts.succeeded(report, fetch_columns(api, connection_id) or {})


def _may_reject(api: Api, live: AirbyteConnection) -> bool:
    """Only a destination that is an application leaves records out of a job that succeeds."""
    try:
        return not is_database(
            api.call("GET", f"destinations/{segment(live.destination_id or '')}", AirbyteDestination)
        )
    except RequestFailed:
        return True


def _clear(clear: Clear, ledger: kit.Ledger, output: str, connection_id: str, link: Callable[[int], str]) -> kit.Result:
    # rivers runs the action for all selected outputs at once, and Airbyte would cancel one clear for the next.
    with kit.locked(tables=[f"the Airbyte connection {connection_id}"], log=ledger.log):
        ledger.overwriting(output, "it was cleared, and has not been synced since")
        try:
            job = clear.run(link)
        except AirbyteError:
            ledger.failed(output, "it was not cleared", changed=bool(clear.job or clear.unconfirmed))
            raise
    return ledger.untouched(output, f"Airbyte job {job.job_id} has cleared it")


def _refuse_after_half_an_append(api: Api, live: AirbyteConnection, jobs: list[AirbyteJob]) -> None:
    """Airbyte's list of jobs is the record, so this holds for any run. Any other sync lifts it, and so does a clear."""
    suspects = half_appended(live, None)
    for job in reversed(jobs):
        if not suspects or job.job_type == "refresh" or (job.job_type, job.status) == ("sync", "succeeded"):
            return
        details = api.detail("jobs/get_without_logs", JobDetails, id=job.job_id)
        if job.job_type != "sync":
            cleared = {stream.key for stream in (details and details.cleared) or suspects}
            suspects = [stream for stream in suspects if stream.key not in cleared or job.status != "succeeded"]
            continue
        if appended := [stream for stream in half_appended(live, details) if stream in suspects]:
            raise AirbyteError(
                f"No sync was started. The last one, job {job.job_id}, ended as {job.status!r} and may have appended "
                f"rows of {labels(appended)}, which a new one would append again. Delete that job's rows, and then "
                f"sync once in Airbyte or with airbyte.sync({live.connection_id!r})."
            )
        return
