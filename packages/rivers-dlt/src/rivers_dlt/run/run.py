"""One step's run of a pipeline: what was left pending, then the selected resources."""

import contextlib
import uuid
from collections.abc import Mapping
from typing import Any

import rivers as rs
from dlt import Pipeline
from dlt.common.exceptions import DltException
from dlt.common.storages import LoadPackageInfo
from dlt.extract import DltSource
from dlt.pipeline.exceptions import PipelineStepFailed

import rivers_integration_kit as kit
from rivers_dlt.definition.tables import Target
from rivers_dlt.errors import Refused, is_interrupt, reason_of
from rivers_dlt.plan.plan import Batch
from rivers_dlt.plan.refusals import disposition_of, disposition_of_table
from rivers_dlt.run.extraction import Extraction
from rivers_dlt.run.packages import Packages
from rivers_dlt.run.progress import Progress
from rivers_dlt.run.receipts import Receipt

Result = rs.Materialization | rs.Observation


class Run:
    """Gives each selected output its verdict.

    Args:
        context: The step's context.
        ledger: Its account, opened over the selected outputs.
        outputs: The name of each output, selected or not, by the name of its resource.
        pipeline: The pipeline, locked.
        target: Where it writes.
        progress: Its collector.
        results: Gets what to yield, which happens later, so that no lock is held while the step's body runs.
    """

    def __init__(
        self,
        context: kit.Context,
        ledger: kit.Ledger,
        outputs: Mapping[str, str],
        pipeline: Pipeline,
        target: Target,
        progress: Progress,
        results: list[Result],
    ) -> None:
        self._ledger, self._outputs, self._pipeline, self._target = ledger, outputs, pipeline, target
        self._progress, self._results = progress, results
        self._packages = Packages(pipeline, target, progress, ledger.log)
        self._partition = kit.partition_of(context)
        self._key = self._partition.key if self._partition else None
        memory = kit.memory_of(context)
        self._step: str = ({} if memory is None else memory).setdefault("dlt/step", uuid.uuid4().hex)

    def catch_up(self) -> bool:
        """Load what earlier runs left, and restore the state. False when the pipeline cannot go on."""
        packages = self._packages
        try:
            if packages.pending():
                packages.check_pending()
                # dlt's restore deletes pending packages when it finds no dataset. That is right if the user dropped
                # it to start again, but not if it has yet to be created.
                if not self._pipeline.first_run:
                    packages.restore_state()
            if pending := packages.pending():
                self._ledger.log.info(f"Loading what an earlier attempt or run left pending: {', '.join(pending)}")
                self._deliver("pending packages")
            packages.restore_state()
        except (DltException, Refused) as error:
            if packages.set_aside(error):
                return self.catch_up()
            self._fail(self._unfinished(), error)
            return False
        return True

    def load(self, source: DltSource, options: Mapping[str, Any], *, is_made_for_run: bool) -> None:
        """Extract and load the outputs that have no verdict yet."""
        where = self._pipeline, self._target, self._progress, self._partition
        extraction = Extraction(source, list(self._outputs), *where, options, is_made_for_run)
        for name in self._unfinished():
            if name not in extraction.resources:
                self._ledger.failed(self._outputs[name], f"the source of this run has no resource {name}")
            elif disposition_of(extraction.resources[name]) == "skip":
                self._results.append(self._ledger.untouched(self._outputs[name], 'its write_disposition is "skip"'))
            elif extraction.is_unbounded(name):
                self._ledger.log.warning(f"{name} has no incremental cursor, so the partition does not limit its rows.")
        with contextlib.closing(extraction):
            self._load(extraction)

    def _load(self, extraction: Extraction) -> None:
        queue = extraction.plan(self._unfinished())
        while queue:
            families = queue.pop(0)
            batch = [name for family in families for name in family]
            try:
                load_id, schema, rows = extraction.extract(families)
                receipt = Receipt(load_id, self._step, self._key, self._pipeline.dataset_name, schema, rows)
                receipt.save(self._pipeline)
                self._deliver(", ".join(batch))
                self._record(receipt, None)
            except (DltException, Refused) as error:
                kept = self._packages.set_aside(error)
                if is_interrupt(error) or self._packages.pending() or getattr(error, "step", None) == "load":
                    self._fail(batch, error)
                    self._ledger.unreported = "not started, because an earlier package could not be loaded"
                    return
                # The package is gone and the cursors are back, so the other families can go into new ones.
                blamed = extraction.blame(error, families)
                for family, cause in blamed:
                    self._fail(
                        family, cause, f"\nNothing was loaded. The extracted rows are in {kept}." if kept else ""
                    )
                guilty = [family for family, _ in blamed]
                rest = [family for family in families if family not in guilty]
                queue[:0] = extraction.replan(rest, error, is_blamed=bool(blamed))

    def _deliver(self, what: str) -> None:
        try:
            self._packages.deliver(what)
        finally:
            done, pending = self._pipeline.list_completed_load_packages(), self._packages.pending()
            for receipt in Receipt.all_of(self._pipeline):
                if receipt.load_id in done:
                    self._record(receipt, self._pipeline.get_load_package_info(receipt.load_id))
                if receipt.load_id not in pending:
                    receipt.discard(self._pipeline)

    def _record(self, receipt: Receipt, package: LoadPackageInfo | None) -> None:
        """Give a verdict to the outputs that this package stands for. None is one that dlt dropped as empty."""
        names = [name for name in self._unfinished() if name in receipt.extracted]
        if not names or (package and package.state != "loaded"):
            return
        schema = package.schema if package else self._pipeline.schemas[receipt.schema]
        jobs = package.jobs["failed_jobs"] if package else []
        failed = {job.job_file_info.table_name: job.failed_message for job in jobs}
        for name in names:
            output, tables = self._outputs[name], receipt.tables(name, schema)
            appends = any(disposition_of_table(schema.tables[root]) == "append" for root in tables.values())
            # Reading a window again whose rows have just arrived would append them twice.
            is_same_window = self._partition and self._partition.start and receipt.partition == self._key and appends
            if receipt.step != self._step and not is_same_window:
                continue
            if reasons := [f"{table}: {failed[table]}" for table in tables if table in failed]:
                self._ledger.failed(output, "\n".join(reasons), bad_data=True, retry=False)
            elif not package and any(receipt.extracted[name].values()):
                self._ledger.failed(output, f"dlt did not load the package {receipt.load_id}", retry=False)
            else:
                self._results.append(self._ledger.written(output, receipt.metadata(name, schema)))

    def _fail(self, names: Batch, error: Exception, remark: str = "") -> None:
        if is_interrupt(error):
            raise KeyboardInterrupt from error
        if pending := self._packages.pending():
            remark += (
                f"\nThe package {pending[0]} stays pending, and the next attempt or run loads it first. To drop it "
                f"and put its cursors back: {self._packages.abort_command}"
            )
        spoilt, unfinished = self._packages.half_loaded(error), self._unfinished()
        for name in filter(unfinished.__contains__, names):
            # A package that dlt has aborted halfway leaves rows that another attempt would write again.
            is_safe = bool(pending) or not spoilt
            self._ledger.failed(self._outputs[name], reason_of(error) + remark, bad_data=name in spoilt, retry=is_safe)
        if names and isinstance(error, DltException):
            step = error.step if isinstance(error, PipelineStepFailed) else "load"
            self._ledger.problem(f"dlt stopped in its {step} step.", error)

    def _unfinished(self) -> list[str]:
        pending = set(self._ledger.pending)
        return [name for name, output in self._outputs.items() if output in pending]
