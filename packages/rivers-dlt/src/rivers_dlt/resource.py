"""Runs a pipeline for a step, and checks its connection. dlt has no rivers resource: the pipeline is one."""

import contextlib
import uuid
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from dlt import Pipeline, Schema
from dlt.common.destination import TDestinationReferenceArg
from dlt.common.schema.typing import TAnySchemaColumns, TSchemaContract, TTableFormat, TWriteDispositionConfig
from dlt.common.typing import TColumnNames, TLoaderFileFormat, TRefreshMode

import rivers_integration_kit as kit
from rivers_dlt.compat import folder_locks, internals, memos, secrets, shortcuts
from rivers_dlt.compat.cursor_bounds import Window
from rivers_dlt.definition import sources
from rivers_dlt.definition.tables import Place, Target
from rivers_dlt.errors import DltError
from rivers_dlt.plan.reading import Reading
from rivers_dlt.plan.refusals import check_place
from rivers_dlt.results.verdicts import Verdicts
from rivers_dlt.run import spent_iterators
from rivers_dlt.run.progress import Progress
from rivers_dlt.run.run import Run

FULL_REFRESH = kit.Action("full_refresh", "Empty the table, and read the source from its start.")


class RunOptions(TypedDict, total=False):
    """The arguments of dlt's `pipeline.run`."""

    destination: TDestinationReferenceArg
    staging: TDestinationReferenceArg
    dataset_name: str
    credentials: Any
    table_name: str
    write_disposition: TWriteDispositionConfig
    columns: TAnySchemaColumns
    primary_key: TColumnNames
    schema: Schema
    loader_file_format: TLoaderFileFormat
    table_format: TTableFormat
    schema_contract: TSchemaContract
    refresh: TRefreshMode


@dataclass(frozen=True)
class Load:
    """One call of `DltSourceAssets.load`.

    Attributes:
        pipeline: The pipeline to run.
        source: What to read.
        is_made_for_run: The source was passed to `load`, and so may already be limited to the partition.
        outputs: The name of each output, by the name of its resource.
        schema: That of the defined source.
        place: Where the outputs say that their tables are, if they do.
        known_secrets: What dlt resolved before the run.
        timeout: In seconds.
        options: For `pipeline.run`.
    """

    pipeline: Pipeline
    source: sources.Source
    is_made_for_run: bool
    outputs: Mapping[str, str]
    schema: Schema
    place: Place | None
    known_secrets: frozenset[str]
    timeout: float | None
    options: RunOptions

    def results(self, context: kit.Context) -> Generator[kit.Result, None, None]:
        known = set(self.outputs.values())
        if not (selected := [output for output in context.output_selection if output in known]):
            return
        title = f"The dlt pipeline {self.pipeline.pipeline_name} failed"
        with kit.Ledger(context, selected, title=title, error=DltError) as ledger:
            ledger.masker.add(*self.known_secrets)
            verdicts = Verdicts(ledger, self.outputs, context.run_id or uuid.uuid4().hex)
            try:
                with self._prepared(ledger) as progress:
                    self._run(context, progress, verdicts, ledger.masker)
            except (Exception, KeyboardInterrupt):
                yield from verdicts.results
                raise
            finally:
                spent_iterators.release()
            yield from verdicts.results

    def _run(self, context: kit.Context, progress: Progress, verdicts: Verdicts, masker: kit.Masker) -> None:
        pipeline, partition = self.pipeline, kit.partition_of(context)
        target = Target.declared(pipeline, self.options.get("schema") or self.schema)
        if self.place and not pipeline.dev_mode:  # its dataset is named after the time when the pipeline was made
            check_place(self.place, target.place, partition)
        is_full_refresh = kit.action_of(context) == FULL_REFRESH.name
        options = {**self.options, "refresh": "drop_data"} if is_full_refresh else self.options
        run = Run(pipeline, target, progress, partition, verdicts, kit.Journal(context))
        window = Window(partition.start, partition.end) if partition and partition.start and partition.end else None
        with target.turn_of(pipeline.pipeline_name, verdicts.log), contextlib.ExitStack() as stack:
            verdicts.has_locks()
            if not run.catch_up():
                return
            if window:
                stack.enter_context(window.offered())
            source = sources.build(self.source, pipeline)
            masker.add(*secrets.given_to(each for one in source.resources.values() for each in sources.lineage(one)))
            knows_partition = self.is_made_for_run or bool(window and window.askers)
            reading = Reading(source, list(self.outputs), pipeline, target, partition, options, knows_partition)
            run.load(reading, window, is_full_refresh=is_full_refresh)

    @contextlib.contextmanager
    def _prepared(self, ledger: kit.Ledger) -> Iterator[Progress]:
        pipeline = self.pipeline
        memos.install()
        shortcuts.install()
        with (
            secrets.masked(ledger.masker),
            folder_locks.for_a_load(pipeline, ledger.log),
            internals.in_step_with_its_folder(pipeline),
        ):
            internals.point(pipeline, self.options)
            if pipeline.destination is None:
                raise ValueError(f"{pipeline.pipeline_name} has no destination. Give dlt.pipeline() one.")
            limit = kit.TimeLimit(self.timeout, f"The dlt pipeline {pipeline.pipeline_name}")
            progress = Progress(pipeline.collector, ledger.log, limit)
            with internals.patched(pipeline, "collector", progress), internals.with_own_destination(pipeline):
                yield progress
