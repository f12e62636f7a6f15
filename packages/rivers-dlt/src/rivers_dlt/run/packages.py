"""Takes a pipeline's load packages from extracted to loaded, or drops them."""

import contextlib
import logging
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from dlt import Pipeline
from dlt.common.configuration import configspec, resolve_configuration
from dlt.common.configuration.specs import BaseConfiguration
from dlt.common.destination.exceptions import DestinationUndefinedEntity
from dlt.common.schema.typing import PIPELINE_STATE_TABLE_NAME
from dlt.common.schema.utils import get_root_table
from dlt.common.storages import LoadPackageInfo
from dlt.pipeline.exceptions import PipelineStepFailed

from rivers_dlt.compat import internals
from rivers_dlt.compat.folder import Folder
from rivers_dlt.definition.tables import Target
from rivers_dlt.errors import Refused
from rivers_dlt.plan.batches import Batch, format_of, table_in, tables_of
from rivers_dlt.plan.refusals import table_appends
from rivers_dlt.run import formats
from rivers_dlt.run.destination import Destination, connected, keeps_notes
from rivers_dlt.run.progress import Progress


@dataclass(frozen=True)
class Packages:
    pipeline: Pipeline
    target: Target
    progress: Progress
    log: logging.Logger

    @property
    def folder(self) -> Folder:
        return Folder(self.pipeline)

    @property
    def dataset(self) -> str | None:
        return self.pipeline.dataset_name

    @contextlib.contextmanager
    def connected(self, schema: str = "", *, writes: bool = False, locks: bool = True) -> Iterator[Destination]:
        """The destination, under its lock unless the caller holds that."""
        found = self.pipeline.schemas[schema] if schema in self.pipeline.schema_names else self.target.schema
        lock = self.target.writing([], self.log) if writes else self.target.reading(self.log)
        with lock if locks else contextlib.nullcontext(), connected(self.pipeline, found) as destination:
            yield destination

    @property
    def abort_command(self) -> str:
        where = ["--pipelines-dir", self.pipeline.pipelines_dir, self.pipeline.pipeline_name]
        return shlex.join(["dlt", "pipeline", *where, "abort-packages"])

    def pending(self) -> list[str]:
        both = [*self.pipeline.list_normalized_load_packages(), *self.pipeline.list_extracted_load_packages()]
        return list(dict.fromkeys(both))

    def info(self, load_id: str) -> LoadPackageInfo | None:
        """None for a package that is gone, as one is that dlt found empty."""
        is_there = load_id in self.pending() or load_id in self.pipeline.list_completed_load_packages()
        return self.pipeline.get_load_package_info(load_id) if is_there else None

    def has_loaded(self, load_id: str) -> bool:
        """By this machine's account."""
        package = self.info(load_id)
        return package is not None and package.state == "loaded"

    def progress_of(self, batches: Sequence[Batch]) -> tuple[bool, set[str]]:
        """Whether dlt has prepared the destination for their package, and the tables that it has written to."""
        package = self.info(batches[0].load_ids[0]) if batches else None
        if package is None or package.state == "extracted":
            return False, set()
        # dlt empties tables before it notes that it has begun, and a refresh drops them even earlier.
        has_begun = internals.has_begun(package) or any(batch.is_refresh for batch in batches)
        return has_begun, {job.job_file_info.table_name for job in package.jobs["completed_jobs"]}

    def jobs(self) -> Counter[str]:
        """How many files the normalized packages have for each table."""
        packages = self._infos(self.pipeline.list_normalized_load_packages())
        return Counter(job.job_file_info.table_name for package in packages for job in package.jobs["new_jobs"])

    def failed_jobs(self, batches: Sequence[Batch]) -> dict[str, str]:
        """The errors, by table, of the jobs that dlt was told to ignore."""
        ids = {batch.load_ids[0] for batch in batches} & set(self.pipeline.list_completed_load_packages())
        jobs = [job for package in self._infos(ids) for job in package.jobs["failed_jobs"]]
        return {job.job_file_info.table_name: job.failed_message for job in jobs}

    def advice_on_pending(self) -> str:
        if not (pending := self.pending()):
            return ""
        advice = f"The package {pending[0]} stays pending, and the next attempt or run loads it first."
        done = [job.job_file_info.table_name for each in self._infos(pending) for job in each.jobs["completed_jobs"]]
        if any(table.lower() != PIPELINE_STATE_TABLE_NAME for table in done):
            return f"{advice} Do not drop it: some of its rows have arrived, and would come again."
        return f"{advice} To drop it and put its cursors back: {self.abort_command}"

    def must_be_loaded(self, batches: Sequence[Batch]) -> bool:
        """Whether the pending packages have rows that cannot be packed again: another program's, or ones that stay."""
        pending = self.pending()
        ours = [batch for batch in batches if not set(batch.load_ids).isdisjoint(pending)]
        if not ours or any(batch.stays for batch in ours):
            return bool(pending)
        # A source that is not the pipeline's first has its state in a package of its own.
        others = self._infos(set(pending).difference(*(batch.load_ids for batch in ours)))
        return any(table.lower() != PIPELINE_STATE_TABLE_NAME for table in _tables(others))

    def interrupted(self) -> dict[str, list[str]]:
        """For each pending package, the tables that a kill left with a job which may have written its rows.

        dlt would run that job again.
        """
        found: dict[str, list[str]] = {}
        for package in self._infos(self.pipeline.list_normalized_load_packages()):
            tables, own = package.schema.tables, package.schema.dlt_table_names()
            started = {job.job_file_info.table_name for job in package.jobs["started_jobs"]}.difference(own)
            # A function of the user's is trusted to merge. Elsewhere, a job that runs twice can double any rows.
            if not keeps_notes(self.pipeline):
                started = {table for table in started if table_appends(get_root_table(tables, table))}
            if started:
                found[package.load_id] = sorted(started)
        return found

    def check_pending(self, batches: Sequence[Batch]) -> None:
        """Refuse to load the pending packages if they belong elsewhere, or if their rows may have arrived."""
        pending, stored = self.pending(), None
        for load_id, tables in self.interrupted().items():
            if not may_resend(load_id):
                raise Refused(
                    f"A run was killed while it wrote to {', '.join(tables)}, and it cannot be told whether the last "
                    f"rows that it sent have arrived. {how_to_resend(load_id)}"
                )
        for batch in batches:
            if batch.dataset != self.pipeline.dataset_name and not set(batch.load_ids).isdisjoint(pending):
                raise Refused(
                    f"A package for the dataset {batch.dataset} is pending, and dlt would load it into "
                    f"{self.pipeline.dataset_name}. Run that one first, and use one pipeline name per dataset."
                )
        # Another machine starts from the destination's cursors, and so reads the same rows.
        if self.pipeline.config.restore_from_destination:
            with self.target.reading(self.log), contextlib.suppress(DestinationUndefinedEntity):
                stored = internals.load_that_stored_state(self.pipeline)
        if stored and stored not in pending and float(stored) > float(pending[0]):  # an id is the time of extraction
            raise Refused(
                f"A package is pending here, but another machine has run {self.pipeline.pipeline_name} since (load "
                f"{stored}), so loading it could double rows. If the source gave that run the same rows, drop the "
                f"package: {self.abort_command}. If not, load it with pipeline.run()."
            )

    def normalize(self, what: str, batches: Sequence[Batch]) -> bool:
        """Normalize every extracted package, and tell the batches. Gives whether rows were converted to Parquet."""
        packages = self._infos(self.pipeline.list_extracted_load_packages())
        if not packages:
            return False
        converted = False
        try:
            with (
                formats.fastest(self.pipeline, packages, lambda: self.target.reading(self.log)) as converted,
                self.progress.stage("normalize", what),
            ):
                self.pipeline.normalize()
        except PipelineStepFailed as error:
            if not (converted and formats.is_to_blame(error)):
                raise
            converted = False
            with self.progress.stage("normalize", f"{what}, as text, in case Parquet cannot hold a value"):
                self.pipeline.normalize()
        self._count(batches)
        return converted

    @contextlib.contextmanager
    def loading(self, *, converted: bool) -> Iterator[None]:
        """Hold the lock on the tables of the normalized packages."""
        self.progress.check_time()
        packages = self._infos(self.pipeline.list_normalized_load_packages())
        with (
            self.target.writing(_tables(packages), self.log),
            formats.frugal(self.pipeline, packages, converted=converted),
        ):
            yield

    def load(self, what: str) -> None:
        """Load every normalized package, oldest first."""
        with self.progress.stage("load", what):
            info = self.pipeline.load()
        for package in info.load_packages if info else ():
            if package.state == "aborted":  # dlt can be told to abort without raising
                reasons = [job.failed_message for job in package.jobs["failed_jobs"]]
                raise PipelineStepFailed(self.pipeline, "load", package.load_id, Refused("\n".join(reasons)))
        # After a signal, dlt lets the running jobs end and may return as if it were done.
        if self.pipeline.has_pending_data:
            raise PipelineStepFailed(self.pipeline, "load", "", KeyboardInterrupt()) from KeyboardInterrupt()
        self.folder.commit()

    def _count(self, batches: Sequence[Batch]) -> None:
        """From dlt's progress, since its metrics count a CSV file's values as rows."""
        writers = Counter(root for batch in batches for rows in batch.rows.values() for root in rows if rows[root])
        schemas = {name: self.pipeline.schemas[name] for name in {batch.schema for batch in batches}}
        for batch in batches:
            batch.tables = tables_of(schemas[batch.schema], {root for rows in batch.rows.values() for root in rows})
            imported = {table_in(file) for file in batch.files if format_of(file) in ("jsonl", "csv")}
            # After extraction, nothing tells whose a row of a shared table is.
            own = [root for root in map(table_in, batch.files_to_load) if writers[root] < 2 and root not in imported]
            batch.normalized |= {t["name"]: self.progress.counts[t["name"]] for root in own for t in batch.chain(root)}

    def _infos(self, load_ids: Iterable[str]) -> list[LoadPackageInfo]:
        return [self.pipeline.get_load_package_info(load_id) for load_id in load_ids]


@configspec
class _Settings(BaseConfiguration):
    """Not read by `dlt.config.get`, whose answer cannot be told from a secret, and would be masked."""

    resend: str = ""


def may_resend(load_id: str) -> bool:
    """The setting names a load, or a table that is checked only once, so it does no harm when it is left in place."""
    return load_id in resolve_configuration(_Settings(), sections=("load",)).resend.replace(",", " ").split()


def how_to_resend(load_id: str) -> str:
    return f'To go on all the same, set LOAD__RESEND={load_id}, or resend = "{load_id}" under [load] in config.toml.'


def _tables(packages: Iterable[LoadPackageInfo]) -> set[str]:
    return {job.job_file_info.table_name for package in packages for jobs in package.jobs.values() for job in jobs}
