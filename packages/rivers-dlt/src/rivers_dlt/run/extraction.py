"""Extracts some of a source's resources into one package, without harm to the rest."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dlt
from dlt import Pipeline
from dlt.extract import DltResource, DltSource
from dlt.pipeline.exceptions import PipelineStepFailed

import rivers_integration_kit as kit
from rivers_dlt.compat import cursor_bounds, internals
from rivers_dlt.definition.sources import lineage
from rivers_dlt.definition.tables import Target, table_name
from rivers_dlt.errors import Refused, culprit_of, table_of
from rivers_dlt.plan.cursors import Cursors, State
from rivers_dlt.plan.plan import Batch, batches, families
from rivers_dlt.plan.refusals import Overwrites, Rows, disposition_of, is_named_in
from rivers_dlt.run import pages, spent_iterators
from rivers_dlt.run.progress import Progress
from rivers_dlt.run.salvage import Salvage


class Extraction:
    """A source, as one step reads it.

    Args:
        source: A copy that is this step's own.
        outputs: The names of all resources that have an output, selected in this run or not.
        pipeline: The pipeline, with its state restored.
        target: Where it writes.
        progress: Its collector.
        partition: The step's partition.
        options: For `pipeline.extract`.
        is_made_for_run: The source was passed to `load`, and so may already be limited to the partition.
    """

    def __init__(
        self,
        source: DltSource,
        outputs: Sequence[str],
        pipeline: Pipeline,
        target: Target,
        progress: Progress,
        partition: kit.Partition | None,
        options: Mapping[str, Any],
        is_made_for_run: bool,
    ) -> None:
        self._source, self._pipeline, self._options, self._is_made_for_run = source, pipeline, options, is_made_for_run
        self._window = (partition.start, partition.end) if partition and partition.start and partition.end else None
        self._refresh = options.get("refresh") or pipeline.refresh
        self._progress, self._salvage = progress, Salvage(pipeline, progress, self._lineage)
        source.schema = options.get("schema") or source.schema  # now, since the source's state goes by its name
        hints: dict[str, Any] = {hint: options.get(hint) for hint in ("table_name", "write_disposition")}
        for resource in source.resources.values():
            resource.apply_hints(**hints)
        self.resources = {name: source.resources[name] for name in outputs if name in source.resources}
        self._tables = {name: table_name(resource, target.schema) for name, resource in self.resources.items()}
        key = partition.key if partition else None
        self._overwrites = Overwrites(self.resources, self._tables, target.dataset, key, self._refresh)
        # dlt reads a replacing resource from its start each time, so nobody has a place in it.
        reads = {
            name: [each.name for each in lineage(resource) if disposition_of(each) != "replace"]
            for name, resource in self.resources.items()
        }
        shares_state = key is not None and not self._window and not is_named_in(key, pipeline.pipeline_name)
        self._cursors = Cursors(reads, key if shares_state else None)

    def plan(self, selected: Sequence[str]) -> list[list[Batch]]:
        """The packages to extract, each as a list of families."""
        if self._refresh and selected:  # a second package would drop what the first has loaded
            return [[list(selected)]]
        ties = {name: [*self._lineage(name), ("table", self._tables[name] or name)] for name in selected}
        alone = {name for name in selected if spent_iterators.has_one(self.resources[name])}
        alone |= {name for name in selected if self._cursors.borrows([name], selected)}
        state = self._state()
        return batches(families(selected, ties), alone, lambda *pair: self._cursors.agree(state, *pair))

    def blame(self, error: Exception, families: Sequence[Batch]) -> list[tuple[Batch, Exception]]:
        """The families that are at fault for a dropped package, each with its error. None may be known."""
        if failures := self._salvage.failures:
            failed = [(family, failures[family[0]]) for family in families if family[0] in failures]
            return [(family, self._as_raised(cause)) for family, cause in failed]
        resource, table = culprit_of(error), table_of(error)
        return [
            (family, error)
            for family in families
            if len(families) == 1
            or self._salvage.wrote(family, table)
            or any(resource in self._lineage(name) for name in family)
        ]

    def replan(self, rest: Sequence[Batch], error: Exception, *, is_blamed: bool) -> list[list[Batch]]:
        """The packages for the other families of a dropped one."""
        kept = [family for family in rest if is_blamed and self._salvage.has(family)]
        others = [family for family in rest if family not in kept]
        # Apart, none is read a third time for the fault of another.
        again = [others] if is_blamed and isinstance(error, Refused) else [[family] for family in others]
        return [package for package in (kept, *again) if package]

    def close(self) -> None:
        self._salvage.clear()

    def is_unbounded(self, name: str) -> bool:
        """Whether the step has a window of time that nothing applies to this resource."""
        has_cursor = any(each.incremental is not None for each in lineage(self.resources[name]))
        return self._window is not None and not has_cursor and not self._is_made_for_run

    def extract(self, families: Sequence[Batch]) -> tuple[str, str, Rows]:
        """Returns the package's id, its schema's name, and its rows by resource and table."""
        batch, progress = [name for family in families for name in family], self._progress
        self._salvage.failures = {}
        for name in batch:
            spent_iterators.check_unread(self.resources[name])
            self._overwrites.check_hints(name, batch)
        source = self._source.with_resources(*batch)
        pages.read_by_page(source)
        rows: Rows = {}
        with (
            self._in_window(source.resources.extracted),
            self._salvage.extracting(source, families),
            internals.on_each_item(source, progress.reading),
            progress.stage("extract", ", ".join(batch), self._watch(source, batch, self._state(), rows)),
        ):
            info = self._pipeline.extract(source, **self._options)
        return info.loads_ids[0], source.schema.name, rows

    @contextlib.contextmanager
    def _in_window(self, resources: Sequence[DltResource]) -> Iterator[None]:
        # Copies of a resource share their cursor object, also across threads and pipelines.
        cursors = {id(each.incremental): each for each in resources if each.incremental is not None}
        names = [f"the cursor of {each.name} ({os.getpid()}, {number})" for number, each in cursors.items()]
        with kit.locked(tables=names), contextlib.ExitStack() as stack:
            if self._window:
                for each in cursors.values():
                    stack.enter_context(
                        cursor_bounds.bounded(each, *self._window, keep_own_range=self._is_made_for_run)
                    )
            yield

    @contextlib.contextmanager
    def _watch(self, source: DltSource, batch: Batch, before: State, rows: Rows) -> Iterator[None]:
        """Runs inside dlt's extraction, where raising drops the package and leaves the state as it was."""
        state, schema = dlt.current.source_state(), source.schema
        tables: Sequence[Mapping[str, Any]] = schema.data_tables(seen_data_only=True)
        owners = {table["name"]: table["resource"] for table in tables if "resource" in table}
        doubtful = [name for name in batch if spent_iterators.may_be_spent(self.resources[name])]
        for name in batch:
            spent_iterators.mark_read(self.resources[name])
        with self._cursors.extracting(state, before, batch, from_start=bool(self._refresh)):
            yield
        for name in batch:
            rows[name] = {table: n for table, n in self._progress.extracted[name].items() if table in schema.tables}
            if not rows[name] and (table := self._tables[name]):
                rows[name] = {table: 0}
            if name in doubtful and disposition_of(self.resources[name]) == "replace" and not any(rows[name].values()):
                raise spent_iterators.spent(name)
        self._overwrites.check_rows(rows, schema, owners, state)

    def _as_raised(self, cause: Exception) -> PipelineStepFailed:
        error = PipelineStepFailed(self._pipeline, "extract", "", cause)
        error.__cause__ = cause
        return error

    def _lineage(self, name: str) -> list[str]:
        return [each.name for each in lineage(self.resources[name])]

    def _state(self) -> State:
        return self._pipeline.state.get("sources", {}).get(self._source.name, {})
