"""Takes a pipeline's load packages from extracted to loaded."""

import contextlib
import errno
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from dlt import Pipeline
from dlt.common.storages.load_package import LoadPackageInfo
from dlt.destinations.exceptions import DatabaseUndefinedRelation
from dlt.pipeline.exceptions import PipelineStepFailed

from rivers_dlt import formats, internals
from rivers_dlt.errors import DltError, chain, is_interrupt
from rivers_dlt.progress import Progress
from rivers_dlt.receipts import Receipt
from rivers_dlt.target import Target


@dataclass(frozen=True)
class Packages:
    pipeline: Pipeline
    target: Target
    progress: Progress
    log: logging.Logger

    def pending(self) -> list[str]:
        return [*self.pipeline.list_normalized_load_packages(), *self.pipeline.list_extracted_load_packages()]

    def restore_state(self) -> None:
        """Take the cursors from the destination, if it has newer ones than this machine."""
        if self.pipeline.config.restore_from_destination and not self.pipeline.dev_mode:
            with self.target.reading(self.log):
                self.pipeline.sync_destination()

    def check_not_overtaken(self) -> None:
        """Another machine starts from the destination's cursors, and so loads the rows of our pending packages."""
        pipeline, pending = self.pipeline, self.pending()
        if not pipeline.config.restore_from_destination:
            return
        stored = None
        with self.target.reading(self.log), contextlib.suppress(DatabaseUndefinedRelation):
            stored = internals.load_that_stored_state(pipeline)
        if stored and stored not in pending and float(stored) > float(pending[0]):
            raise DltError(
                f"The package {pending[0]} is pending here, but another machine has run {pipeline.pipeline_name} since "
                f"(load {stored}), so loading it could double rows. If the source could give that run the same rows, "
                f"drop it: dlt pipeline --pipelines-dir {pipeline.pipelines_dir} {pipeline.pipeline_name} "
                "abort-packages. If not, load it with pipeline.run()."
            )

    def deliver(self, what: str) -> list[LoadPackageInfo]:
        """Normalize and load every pending package, oldest first."""
        pipeline = self.pipeline
        converted = self._normalize(what)
        packages = [pipeline.get_load_package_info(load_id) for load_id in pipeline.list_normalized_load_packages()]
        if not packages:
            return []
        tables = {job.job_file_info.table_name for each in packages for jobs in each.jobs.values() for job in jobs}
        with (
            self.target.writing(tables, self.log),
            self.progress.stage("load", what),
            formats.frugal(pipeline, packages, converted=converted),
        ):
            loaded = pipeline.load()
        # After a signal, dlt lets the running jobs end and may return as if it were done.
        if pipeline.has_pending_data:
            raise KeyboardInterrupt
        return loaded.load_packages

    def set_aside(self, error: PipelineStepFailed) -> Path | None:
        """Move a package away that can never be normalized, since it would block every later run.

        None of it has been loaded, and its cursors go back, so that the next run asks the source for the same rows.
        """
        pipeline = self.pipeline
        may_pass = is_interrupt(error) or any(map(_is_of_the_machine, chain(error)))
        if error.step != "normalize" or may_pass or self.pending() != [error.load_id]:
            return None
        kept = Path(pipeline.working_dir, "rejected", error.load_id)
        shutil.copytree(pipeline.get_load_package_info(error.load_id).package_path, kept, dirs_exist_ok=True)
        pipeline.abort_packages()
        if receipt := Receipt.read(pipeline, error.load_id):
            receipt.discard(pipeline)
        return kept

    def _normalize(self, what: str) -> bool:
        """Returns whether rows were converted to Parquet."""
        extracted = self.pipeline.list_extracted_load_packages()
        if not extracted:
            return False
        jobs = [job for load_id in extracted for job in self.pipeline.get_load_package_info(load_id).jobs["new_jobs"]]
        imported = {job.job_file_info.table_name for job in jobs if job.job_file_info.file_format in ("jsonl", "csv")}
        try:
            with formats.fastest(self.pipeline, extracted) as converted, self.progress.stage("normalize", what):
                self.pipeline.normalize()
        except PipelineStepFailed as error:
            if not (converted and formats.is_to_blame(error)):
                raise
            converted = False
            with self.progress.stage("normalize", f"{what}, as text, since Parquet cannot hold a value"):
                self.pipeline.normalize()
        for receipt in filter(None, (Receipt.read(self.pipeline, load_id) for load_id in extracted)):
            # From dlt's progress, since its metrics count a CSV file's values as rows.
            receipt.normalized = {table: rows for table, rows in self.progress.counts.items() if table not in imported}
            receipt.save(self.pipeline)
        return converted


def _is_of_the_machine(error: BaseException) -> bool:
    # EOVERFLOW comes from a number that is too large for a date.
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno not in (None, errno.EOVERFLOW))


def is_half_loaded(pipeline: Pipeline, load_id: str, tables: dict[str, str]) -> bool:
    """Whether a package that failed has changed any of these tables."""
    package = pipeline.get_load_package_info(load_id)
    done = {job.job_file_info.table_name for job in package.jobs["completed_jobs"]}
    begun = bool(done or package.schema_update) or Path(package.package_path, "applied_schema_updates.json").exists()
    emptied = any(package.schema.tables[root].get("write_disposition") == "replace" for root in tables.values())
    return not done.isdisjoint(tables) or (begun and emptied)
