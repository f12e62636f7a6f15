"""One step's run of a pipeline: what was left pending, then the selected resources."""

import uuid
from collections.abc import Mapping
from typing import Any

import rivers as rs
from dlt import Pipeline
from dlt.common.storages.load_package import LoadPackageInfo
from dlt.extract import DltSource
from dlt.pipeline.exceptions import PipelineStepFailed

import rivers_integration_kit as kit
from rivers_dlt.errors import Refused, culprit_of, is_interrupt, reason_of
from rivers_dlt.extraction import Extraction
from rivers_dlt.overwrites import disposition_of, disposition_of_table
from rivers_dlt.packages import Packages, is_half_loaded
from rivers_dlt.plan import Batch
from rivers_dlt.progress import Progress
from rivers_dlt.receipts import Receipt
from rivers_dlt.target import Target


class Run:
    """Gives each selected output its verdict.

    Attributes:
        results: What to yield. They are collected, so that no lock is held while the step's body has the word.
    """

    def __init__(
        self,
        context: kit.Context,
        ledger: kit.Ledger,
        outputs: Mapping[str, str],
        pipeline: Pipeline,
        target: Target,
        progress: Progress,
    ) -> None:
        self.results: list[rs.Materialization | rs.Observation] = []
        self._ledger, self._outputs, self._pipeline, self._target = ledger, outputs, pipeline, target
        self._progress = progress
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
                packages.check_not_overtaken()
                # dlt's restore deletes pending packages when it finds no dataset. That is right if the user dropped
                # it to start again, but not if it has yet to be created.
                if not self._pipeline.first_run:
                    packages.restore_state()
            if pending := packages.pending():
                self._ledger.log.info(f"Loading what an earlier attempt or run left pending: {', '.join(pending)}")
                self._deliver("pending packages")
            packages.restore_state()
        except PipelineStepFailed as error:
            if kept := packages.set_aside(error):
                self._ledger.log.warning(f"A pending package was moved to {kept}: {reason_of(error)}")
                return self.catch_up()
            self._fail(self._unfinished(), error)
            return False
        return True

    def load(self, source: DltSource, options: Mapping[str, Any], *, keep_own_range: bool) -> None:
        outputs = list(self._outputs)
        extraction = Extraction(source, outputs, self._pipeline, self._target, self._partition, options, keep_own_range)
        for name in self._unfinished():
            if name not in extraction.resources:
                self._ledger.failed(self._outputs[name], f"the source of this run has no resource {name}")
            elif disposition_of(extraction.resources[name]) == "skip":
                self.results.append(self._ledger.untouched(self._outputs[name], 'its write_disposition is "skip"'))
        queue = extraction.plan(self._unfinished())
        while queue:
            families = queue.pop(0)
            batch = [name for family in families for name in family]
            try:
                load_id, schema, rows = extraction.extract(batch, self._progress)
                Receipt(load_id, self._step, self._key, schema, rows).save(self._pipeline)
                self._deliver(", ".join(batch), load_id)
            except (PipelineStepFailed, Refused) as error:
                kept = self._packages.set_aside(error) if isinstance(error, PipelineStepFailed) else None
                if is_interrupt(error) or self._packages.pending() or getattr(error, "step", "") == "load":
                    self._fail(batch, error)
                    self._ledger.unreported = "not started, because an earlier package could not be loaded"
                    return
                # The package is gone and the cursors are back, so the other families can be read again.
                guilty = families[0] if len(families) == 1 else _family_of(culprit_of(error), families, extraction)
                self._fail(guilty, error, f"\nNothing was loaded. The extracted rows are in {kept}." if kept else "")
                rest = [family for family in families if family is not guilty]
                queue[:0] = [rest] if rest and isinstance(error, Refused) else [[family] for family in rest]

    def _deliver(self, what: str, own_load_id: str | None = None) -> None:
        loaded = {package.load_id: package for package in self._packages.deliver(what)}
        for load_id in dict.fromkeys([*loaded, *filter(None, [own_load_id])]):
            if receipt := Receipt.read(self._pipeline, load_id):
                self._record(receipt, loaded.get(load_id))
                receipt.discard(self._pipeline)

    def _record(self, receipt: Receipt, package: LoadPackageInfo | None) -> None:
        """`package` is None when dlt has dropped it for being empty."""
        schema = package.schema if package else self._pipeline.schemas[receipt.schema]
        failed = (
            {job.job_file_info.table_name: job.failed_message for job in package.jobs["failed_jobs"]} if package else {}
        )
        for name in [name for name in self._unfinished() if name in receipt.extracted]:
            output, tables = self._outputs[name], receipt.tables(name, schema)
            appends = any(disposition_of_table(schema.tables[root]) == "append" for root in tables.values())
            # Reading a window again whose rows have just arrived would append them twice.
            is_same_window = self._partition and self._partition.start and receipt.partition == self._key and appends
            if receipt.step != self._step and not is_same_window:
                continue
            if reasons := [f"{table}: {failed[table]}" for table in tables if table in failed]:
                self._ledger.failed(output, "\n".join(reasons), bad_data=True, retry=False)
            elif package.state != "loaded" if package else any(receipt.extracted[name].values()):
                self._ledger.failed(output, f"dlt did not load the package {receipt.load_id}", retry=False)
            else:
                metadata = {"dlt/dataset": self._pipeline.dataset_name, **receipt.metadata(name, schema)}
                self.results.append(self._ledger.written(output, metadata))

    def _fail(self, names: Batch, error: Exception, remark: str = "") -> None:
        if is_interrupt(error):
            raise KeyboardInterrupt from error
        pipeline, spoilt = self._pipeline, set()
        if isinstance(error, PipelineStepFailed) and error.step == "load" and error.load_id:
            if receipt := Receipt.read(pipeline, error.load_id):
                schema = pipeline.schemas[receipt.schema]
                spoilt = {
                    name
                    for name in receipt.extracted
                    if is_half_loaded(pipeline, error.load_id, receipt.tables(name, schema))
                }
        if pending := self._packages.pending():
            remark += (
                f"\nThe package {pending[0]} stays pending, and the next attempt or run loads it first. If it can never "
                f"load: dlt pipeline --pipelines-dir {pipeline.pipelines_dir} {pipeline.pipeline_name} abort-packages"
            )
        for name in names:
            self._ledger.failed(self._outputs[name], reason_of(error) + remark, bad_data=name in spoilt)
        if names and isinstance(error, PipelineStepFailed):
            self._ledger.problem(f"dlt stopped in its {error.step} step.", error)

    def _unfinished(self) -> list[str]:
        pending = set(self._ledger.pending)
        return [name for name, output in self._outputs.items() if output in pending]


def _family_of(culprit: str | None, families: list[Batch], extraction: Extraction) -> Batch:
    return next((family for family in families if any(culprit in extraction.reads[name] for name in family)), [])
