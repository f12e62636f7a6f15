"""Runs a sync, for a step or by itself."""

import contextlib
import functools
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import AirbyteConnection, labels
from rivers_airbyte.definition.outputs import Definition
from rivers_airbyte.errors import AirbyteError, RequestFailed
from rivers_airbyte.plan import RELOAD, plan
from rivers_airbyte.results.events import AirbyteJob, JobDetails, SyncReport
from rivers_airbyte.results.verdicts import Verdicts, half_appended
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
        if planned.unknown:
            ledger.log.warning(f"These streams of the connection have no output: {labels(planned.unknown)}. {RELOAD}")
        if planned.others:
            ledger.log.info(f"{planned.note} It also writes: {labels(planned.others)}")

        verdicts = Verdicts(ledger, kit.Journal(self.context), self.definition, live, planned)
        link = functools.partial(api.server.job_link, live.workspace_id, connection_id)
        check = functools.partial(_refuse_after_half_an_append, api, live)
        sync = Sync(api, self.settings, connection_id, join=not self.definition.has_deps, check_last=check)
        try:
            job = sync.run(link)
        except AirbyteError:
            if sync.job or sync.unconfirmed:
                verdicts.failed(sync.details)
            raise
        report = SyncReport(job, sync.details, sync.joined, link(job.job_id), sync.previous)
        yield from verdicts.succeeded(report, fetch_columns(api, connection_id) or {})


def _refuse_after_half_an_append(api: Api, live: AirbyteConnection, last: AirbyteJob) -> None:
    """Airbyte's list of jobs is the record, so this holds for any run, and any other sync lifts it."""
    if last.job_type != "sync" or last.status == "succeeded" or not half_appended(live, None):
        return
    if appended := half_appended(live, api.detail("jobs/get_without_logs", JobDetails, id=last.job_id)):
        raise AirbyteError(
            f"No sync was started. The last one, job {last.job_id}, ended as {last.status!r} and may have appended "
            f"rows of {labels(appended)}, which a new one would append again. Delete that job's rows, and then sync "
            f"once in Airbyte or with airbyte.sync({live.connection_id!r})."
        )
