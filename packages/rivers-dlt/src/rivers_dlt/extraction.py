"""Extracts some of a source's resources into one package, without harm to the rest."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dlt
from dlt import Pipeline
from dlt.extract import DltSource

import rivers_integration_kit as kit
from rivers_dlt import internals, one_shots, overwrites, pages, windows
from rivers_dlt.cursors import Cursors, State, note, notes_in
from rivers_dlt.overwrites import disposition_of
from rivers_dlt.plan import Batch, batches, families
from rivers_dlt.progress import Progress
from rivers_dlt.sources import lineage
from rivers_dlt.target import Target, table_name


class Extraction:
    """A source, as one step reads it.

    Args:
        source: A copy that is this step's own.
        outputs: The names of all resources that have an output, selected in this run or not.
        pipeline: The pipeline, with its state restored.
        target: Where it writes.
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
        partition: kit.Partition | None,
        options: Mapping[str, Any],
        is_made_for_run: bool,
    ) -> None:
        self._source, self._pipeline, self._target, self._partition = source, pipeline, target, partition
        self._options, self._is_made_for_run = options, is_made_for_run
        self._key = partition.key if partition else None
        self.resources = {name: source.resources[name] for name in outputs if name in source.resources}
        for resource in self.resources.values():
            resource.apply_hints(**{hint: options.get(hint) for hint in ("table_name", "write_disposition")})
        self._tables = {name: table_name(resource, target.schema) for name, resource in self.resources.items()}
        self._reads = {name: [each.name for each in lineage(resource)] for name, resource in self.resources.items()}
        shares_state = (
            partition and not partition.start and not overwrites.is_named_in(partition.key, pipeline.pipeline_name)
        )
        self._cursors = Cursors(self._reads, self._key if shares_state else None)

    def plan(self, selected: Sequence[str]) -> list[list[Batch]]:
        """The packages to extract, each as a list of families."""
        ties = {name: [*self._reads[name], ("table", self._tables[name] or name)] for name in selected}
        alone = {name for name in selected if one_shots.has_one(self.resources[name])}
        state = self._pipeline.state.get("sources", {}).get(self._source.name, {})
        return batches(families(selected, ties), alone, lambda *pair: self._cursors.agree(state, *pair))

    def family_of(self, resource: str | None, among: Sequence[Batch]) -> Batch:
        """The family that reads this resource, or an empty one."""
        return next((family for family in among if any(resource in self._reads[name] for name in family)), [])

    def is_unbounded(self, name: str) -> bool:
        """Whether the step has a window of time that nothing applies to this resource."""
        has_window = self._partition is not None and self._partition.start is not None
        has_cursor = any(each.incremental is not None for each in lineage(self.resources[name]))
        return has_window and not has_cursor and not self._is_made_for_run

    def extract(self, batch: Batch, progress: Progress) -> tuple[str, str, dict[str, dict[str, int]]]:
        """Returns the package's id, its schema's name, and its rows by resource and table."""
        for name in batch:
            self._check_before(name, batch)
        source = self._source.with_resources(*batch)
        read = list({id(resource): resource for resource in source.resources.extracted}.values())
        pages.read_by_page(source)
        rows: dict[str, dict[str, int]] = {}
        with contextlib.ExitStack() as stack:
            # Copies of a resource share their cursor object, also across threads.
            cursors = [
                f"the cursor of {each.name} ({os.getpid()}, {id(each.incremental)})"
                for each in read
                if each.incremental
            ]
            stack.enter_context(kit.locked(tables=cursors))
            if self._partition and (start := self._partition.start) and (end := self._partition.end):
                for resource in read:
                    stack.enter_context(windows.bounded(resource, start, end, keep_own_range=self._is_made_for_run))
            stack.enter_context(internals.on_each_item(source, progress.reading))
            with progress.stage("extract", ", ".join(batch), self._watch(source, batch, progress, rows)):
                info = self._pipeline.extract(source, **self._options)
        return info.loads_ids[0], source.schema.name, rows

    def _check_before(self, name: str, batch: Batch) -> None:
        resource = self.resources[name]
        one_shots.check_unread(resource)
        has_merge_key = bool(internals.hints_of(resource).get("merge_key"))
        refreshes = self._options.get("refresh") or self._pipeline.refresh
        if refreshes or overwrites.overwrites(disposition_of(resource), has_merge_key=has_merge_key):
            table = self._tables[name]
            writers = {other for other, written in self._tables.items() if table and written == table}
            if refreshes == "drop_sources":
                writers, table = set(self.resources), "its source's tables"
            if table or refreshes:
                absent = writers - set(batch) if refreshes else self._absent(name, writers, batch)
                overwrites.check(name, table or "its tables", self._target.dataset, self._key, absent)

    def _absent(self, name: str, writers: set[str], batch: Batch) -> set[str]:
        """The writers of a table that do not overwrite it together with this one."""
        alike = {
            other for other in batch if disposition_of(self.resources[other]) == disposition_of(self.resources[name])
        }
        return writers - alike

    @contextlib.contextmanager
    def _watch(
        self, source: DltSource, batch: Batch, progress: Progress, rows: dict[str, dict[str, int]]
    ) -> Iterator[None]:
        """Runs inside dlt's extraction, where raising drops the package and leaves the state as it was."""
        state, schema = dlt.current.source_state(), source.schema
        owners = {table["name"]: table.get("resource") for table in schema.data_tables(seen_data_only=True)}
        doubtful = [name for name in batch if one_shots.may_be_spent(self.resources[name])]
        for name in batch:
            one_shots.mark_read(self.resources[name])
        with self._cursors.extracting(state, batch):
            yield
        for name in batch:
            rows[name] = {table: count for table, count in progress.extracted[name].items() if table in schema.tables}
            if not rows[name] and (table := self._tables[name]):
                rows[name] = {table: 0}
            if name in doubtful and disposition_of(self.resources[name]) == "replace" and not any(rows[name].values()):
                raise one_shots.spent(name)
        self._check_after(source, state, rows, owners)

    def _check_after(
        self, source: DltSource, state: State, rows: Mapping[str, Mapping[str, int]], owners: Mapping[str, str | None]
    ) -> None:
        """Rows can choose their table and its disposition, which so are known only now."""
        writers = {table: set(names) for table, names in notes_in(state).get("writers", {}).items()}
        # dlt also empties the tables that a replacing resource wrote earlier and now has no rows for.
        touched = [(name, table) for name in rows for table in rows[name]]
        touched += [(owner, table) for table, owner in owners.items() if owner in rows]
        for name, table in touched:
            writers.setdefault(table, set()).update(filter(None, (name, owners.get(table))))
        for name, table in touched:
            found = source.schema.tables.get(table)
            if found is None or "parent" in found:
                continue
            others = {
                other for other in writers[table] if other in self.resources and self._tables[other] in (None, table)
            }
            has_merge_key = any(column.get("merge_key") for column in found["columns"].values())
            disposition = overwrites.disposition_of_table(found)
            is_written = table in rows[name] or disposition_of(self.resources[name]) == "replace"
            if is_written and overwrites.overwrites(disposition, has_merge_key=has_merge_key):
                overwrites.check(name, table, self._target.dataset, self._key, others - set(rows))
        chosen = {name for name, table in self._tables.items() if table is None}
        note(
            state,
            "writers",
            {table: sorted(names) for table, names in writers.items() if len(names) > 1 and names & chosen},
        )
