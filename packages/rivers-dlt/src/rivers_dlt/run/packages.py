"""Takes a pipeline's load packages from extracted to loaded."""

import contextlib
import errno
import logging
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dlt import Pipeline
from dlt.common.destination.exceptions import DestinationUndefinedEntity
from dlt.common.schema.typing import PIPELINE_STATE_TABLE_NAME
from dlt.common.schema.utils import get_root_table
from dlt.common.storages import LoadPackageInfo
from dlt.common.storages.load_package import LoadJobInfo
from dlt.pipeline.exceptions import PipelineStepFailed

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
from rivers_dlt.definition.tables import Target
from rivers_dlt.errors import Refused, is_interrupt, reason_of
from rivers_dlt.run import formats
from rivers_dlt.run.progress import Progress
from rivers_dlt.run.receipts import Receipt


@dataclass(frozen=True)
class Packages:
    pipeline: Pipeline
    target: Target
    progress: Progress
    log: logging.Logger

    @property
    def abort_command(self) -> str:
        where = ["--pipelines-dir", self.pipeline.pipelines_dir, self.pipeline.pipeline_name]
        return shlex.join(["dlt", "pipeline", *where, "abort-packages"])

    def pending(self) -> list[str]:
        return [*self.pipeline.list_normalized_load_packages(), *self.pipeline.list_extracted_load_packages()]

    def restore_state(self) -> None:
        """Take the cursors from the destination, if it has newer ones than this machine."""
        if self.pipeline.config.restore_from_destination and not self.pipeline.dev_mode:
            with self.target.reading(self.log):
                self.pipeline.sync_destination()

    def check_pending(self) -> None:
        """Refuse to load the pending packages if they belong elsewhere, or if their rows have arrived since."""
        pending, stored = self.pending(), None
        for receipt in Receipt.all_of(self.pipeline):
            if receipt.load_id in pending and receipt.dataset != self.pipeline.dataset_name:
                raise Refused(
                    f"A package for the dataset {receipt.dataset} is pending, and dlt would load it into "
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
                "package. If not, load it with pipeline.run()."
            )

    def deliver(self, what: str) -> None:
        """Normalize and load every pending package, oldest first."""
        converted = self._normalize(what)
        packages = self._infos(self.pipeline.list_normalized_load_packages())
        if not packages:
            return
        with (
            self.target.writing({job.job_file_info.table_name for job in _new_jobs(packages)}, self.log),
            self.progress.stage("load", what),
            formats.frugal(self.pipeline, packages, converted=converted),
        ):
            self.pipeline.load()
        # After a signal, dlt lets the running jobs end and may return as if it were done.
        if self.pipeline.has_pending_data:
            raise KeyboardInterrupt

    def set_aside(self, error: Exception) -> Path | None:
        """Move a package away that can never be normalized, since it would block every later run.

        None of it has been loaded, and its cursors go back, so that the next run asks the source for the same rows.
        """
        if not isinstance(error, PipelineStepFailed) or error.step != "normalize":
            return None
        # A source that is not the pipeline's first has its state in a package of its own.
        others = _new_jobs(self._infos(load_id for load_id in self.pending() if load_id != error.load_id))
        holds_rows = any(job.job_file_info.table_name.lower() != PIPELINE_STATE_TABLE_NAME for job in others)
        if holds_rows or not error.load_id or is_interrupt(error) or any(map(_is_of_the_machine, kit.causes(error))):
            return None
        kept = Path(self.pipeline.working_dir, "rejected", error.load_id)
        shutil.copytree(self.pipeline.get_load_package_info(error.load_id).package_path, kept, dirs_exist_ok=True)
        self.pipeline.abort_packages()
        self.log.warning(f"A package that cannot be normalized was moved to {kept}: {reason_of(error)}")
        return kept

    def half_loaded(self, error: Exception) -> set[str]:
        """The resources whose tables a failed load has changed: it wrote some rows, or emptied them to replace them."""
        if not isinstance(error, PipelineStepFailed) or error.step != "load" or not error.load_id:
            return set()
        package = self.pipeline.get_load_package_info(error.load_id)
        tables = package.schema.tables
        roots = {
            state: {str(get_root_table(tables, job.job_file_info.table_name)["name"]) for job in jobs}
            for state, jobs in package.jobs.items()
        }
        changed = roots["completed_jobs"]
        if internals.has_begun(package):
            changed |= {
                root for each in roots.values() for root in each if tables[root].get("write_disposition") == "replace"
            }
        receipts = [each for each in Receipt.all_of(self.pipeline) if each.load_id == error.load_id]
        sharers = {name for each in receipts for name, written in each.extracted.items() if changed & written.keys()}
        return sharers | {tables[root].get("resource") or root for root in changed}

    def _normalize(self, what: str) -> bool:
        """Returns whether rows were converted to Parquet."""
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
        files = [job.job_file_info for job in _new_jobs(packages)]
        imported = {file.table_name for file in files if file.file_format in ("jsonl", "csv")}
        for receipt in Receipt.all_of(self.pipeline):
            if any(receipt.load_id == package.load_id for package in packages):
                # From dlt's progress, since its metrics count a CSV file's values as rows.
                receipt.normalized = {table: n for table, n in self.progress.counts.items() if table not in imported}
                receipt.save(self.pipeline)
        return converted

    def _infos(self, load_ids: Iterable[str]) -> list[LoadPackageInfo]:
        return [self.pipeline.get_load_package_info(load_id) for load_id in load_ids]


def _new_jobs(packages: Iterable[LoadPackageInfo]) -> list[LoadJobInfo]:
    return [job for package in packages for job in package.jobs["new_jobs"]]


def _is_of_the_machine(error: BaseException) -> bool:
    # EOVERFLOW comes from a number that is too large for a date.
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno not in (None, errno.EOVERFLOW))
