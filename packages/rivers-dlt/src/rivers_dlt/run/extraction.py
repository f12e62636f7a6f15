"""Fills one package: with batches that were read earlier, and then by reading one family after the other."""

import contextlib
import copy
import functools
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dlt
from dlt import Pipeline, Schema
from dlt.extract import DltResource, DltSource

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
from rivers_dlt.compat.cursor_bounds import Window
from rivers_dlt.compat.folder import Folder
from rivers_dlt.compat.versions import lapsed
from rivers_dlt.definition.sources import lineage
from rivers_dlt.plan import changes
from rivers_dlt.plan.batches import Batch, table_in, tables_of, window_of
from rivers_dlt.plan.cursors import State, put
from rivers_dlt.plan.plan import Family, Turn
from rivers_dlt.plan.reading import Reading
from rivers_dlt.plan.refusals import Rows, disposition_of, starts_anew
from rivers_dlt.run import pages, spent_iterators
from rivers_dlt.run.batch_store import BatchStore
from rivers_dlt.run.progress import Progress


@dataclass
class Packing:
    """What goes into a package. When dlt drops it for a failure, this says how far it came.

    Attributes:
        batches: Those that have been read.
        turns: What is still to be read.
        reading: The turn that is being read.
    """

    batches: list[Batch]
    turns: list[Turn]
    reading: Turn = field(default_factory=list)


class Extraction:
    """dlt extracts a list of sources into one package, and tells its collector when it begins and ends each. So each
    turn is one source of that list, and its files and its changes to the state are kept as a batch when it ends.

    Args:
        reading: The step's source, and the rules for reading it.
        pipeline: The pipeline, with its state restored.
        store: Keeps the batches.
        progress: The pipeline's collector.
        window: The step's window of time, if it has one.
        step: The step's id, for its batches.
    """

    def __init__(
        self,
        reading: Reading,
        pipeline: Pipeline,
        store: BatchStore,
        progress: Progress,
        window: Window | None,
        step: str,
    ) -> None:
        self.reading, self._pipeline, self._store, self._progress = reading, pipeline, store, progress
        self._window, self._step = window, step

    def state(self) -> State:
        return self._pipeline.state.get("sources", {}).get(self.reading.source.name, {})

    def pack(self, packing: Packing) -> None:
        """Leave a pending package of all of it, or raise and leave none."""
        to_read = [name for turn in packing.turns for family in turn for name in family]
        source = self.reading.source.with_resources(*to_read)
        pages.read_by_page(source)
        if not self.reading.refresh:  # a refresh is one turn, and drops the tables of what is selected before it
            source.resources.select()
        package = _Package(source, packing, self.state(), len(packing.turns) + bool(packing.batches))
        blocks = [self._turn(package, replays=number == 0 and bool(packing.batches)) for number in range(package.left)]
        names = [name for batch in packing.batches for name in batch.rows] + to_read
        try:
            with (
                internals.in_turns(self._pipeline, source, len(blocks)) as sources,
                internals.on_each_item(source, self._progress.reading),
                self._progress.stage("extract", ", ".join(names), blocks),
            ):
                info = self._pipeline.extract(sources, **self.reading.extract_options)
        except BaseException:
            internals.forget_schemas(self._pipeline)
            raise
        written = {
            table
            for metrics in info.metrics[info.loads_ids[0]]
            for table, found in metrics["table_metrics"].items()
            if found.items_count and table != source.schema.state_table_name
        }
        seen = {table for batch in packing.batches for rows in batch.rows.values() for table in rows if rows[table]}
        emptied = self._pipeline.get_load_package_info(info.loads_ids[0]).truncated_tables if package.spared else ()
        if package.left or not written <= seen or not package.spared.isdisjoint(emptied or ()):
            Folder(self._pipeline).roll_back()
            for batch in packing.batches:
                if batch.read_as == info.loads_ids[0]:
                    self._store.discard(batch)
            raise lapsed("check which tables a load overwrites")
        for batch in packing.batches:
            if not batch.is_loaded:
                batch.load_ids = list(info.loads_ids)

    @contextlib.contextmanager
    def _turn(self, package: "_Package", *, replays: bool) -> Iterator[None]:
        """Runs inside dlt's extraction, where raising drops the package and leaves the state as it was."""
        schema, state, packing = dlt.current.source_schema(), dlt.current.source_state(), package.packing
        if package.owners is None:
            tables: Sequence[Mapping[str, Any]] = schema.data_tables(seen_data_only=True)
            package.owners = {table["name"]: table["resource"] for table in tables if "resource" in table}
        if replays:
            for batch in packing.batches:
                self._replay(batch, schema, state)
            package.files.update(internals.job_files())
            yield
        else:
            packing.reading = packing.turns.pop(0)
            with self._read(package, schema, state):
                yield
            packing.reading = []
        package.left -= 1
        if not package.left:
            self._seal(packing.batches, schema, package.owners, state)

    def _replay(self, batch: Batch, schema: Schema, state: State) -> None:
        for name, table in copy.deepcopy(batch.tables).items():
            known: Any = schema.tables.get(name, {"columns": {}})  # other runs may have added to it since
            typed = {key: column for key, column in table["columns"].items() if "data_type" in column}
            table["columns"] = table["columns"] | known["columns"] | typed
            if not batch.is_loaded:
                schema.tables[name] = known | table
        internals.placeholders().update(batch.placeholders)
        self._store.give_files(batch, internals.jobs_folder(), _load_id())
        if not (batch.is_loaded and changes.conflicts(state, batch.changes)):
            changes.apply(state, batch.changes)

    @contextlib.contextmanager
    def _read(self, package: "_Package", schema: Schema, state: State) -> Iterator[None]:
        reading, source, turn = self.reading, package.source, package.packing.reading
        names = [name for family in turn for name in family]
        before = package.state_at_start if reading.refresh else changes.copy_of(state)
        for name in names:
            spent_iterators.check_unread(reading.resources[name])
            reading.overwrites.check_hints(name, [*names, *package.packing_names()])
        if reading.refresh:
            package.spared = internals.spare_tables(schema, reading.spared(names))
        doubtful = [name for name in names if spent_iterators.may_be_spent(reading.resources[name])]
        source.resources.select(*names)
        resources = source.resources.extracted
        for resource in resources:
            if starts_anew(resource):  # as dlt does for what is selected before a turn begins
                put(state, resource.name, {})
        for name in names:
            spent_iterators.mark_read(reading.resources[name])
        if reading.partition:
            self._progress.on_rows = self._partition_check(source)
        with self._in_window(resources), reading.cursors.extracting(state, before, names, from_start=reading.refresh):
            yield
            reading.check_shared_state(names, before, state)
            for resource in resources if self._window else ():
                self._is_bounded(resource)
        source.resources.select()
        rows = {name: self._rows(name, schema) for name in names}
        for name in doubtful:
            if disposition_of(reading.resources[name]) == "replace" and not any(rows[name].values()):
                raise spent_iterators.spent(name)
        files = sorted(internals.job_files() - package.files)
        package.files.update(files)
        package.packing.batches += self._batches(turn, rows, files, changes.between(before, state), schema)

    def _partition_check(self, source: DltSource) -> Callable[[str], None]:
        """At a resource's first rows, it has its cursor, and has had its chance to ask for the window."""
        askers = self._window.askers if self._window else set()
        askers.clear()

        @functools.cache
        def check(name: str) -> None:
            ancestors = lineage(source.resources[name])
            is_bounded = [self._is_bounded(each) for each in ancestors]
            has_asked = not askers.isdisjoint([None, *(each.name for each in ancestors)])
            if not (any(is_bounded) or has_asked) and (warning := self.reading.check_unbounded(name)):
                self._progress.log.warning(warning)

        return lambda name: check(name) if name in self.reading.resources else None

    def _is_bounded(self, resource: DltResource) -> bool:
        return self._window is not None and self._window.bounds(resource)

    @contextlib.contextmanager
    def _in_window(self, resources: Sequence[DltResource]) -> Iterator[None]:
        # Copies of a resource share their cursor object, also across threads and pipelines.
        cursors = {id(each.incremental): each for each in resources if each.incremental is not None}
        names = [f"the cursor of {each.name} ({os.getpid()}, {number})" for number, each in cursors.items()]
        with kit.mutex(*names), contextlib.ExitStack() as stack:
            for each in cursors.values() if self._window else ():
                assert self._window
                stack.enter_context(self._window.bounding(each, keep_own_range=self.reading.knows_partition))
            yield

    def _rows(self, name: str, schema: Schema) -> dict[str, int]:
        rows = {table: n for table, n in self._progress.extracted[name].items() if table in schema.tables}
        declared = self.reading.tables[name]
        return rows or ({declared: 0} if declared else {})

    def _batches(
        self, turn: Turn, rows: Rows, files: list[str], moved: list[changes.Change], schema: Schema
    ) -> list[Batch]:
        """One for each family, or one for all if it cannot be told whose a table or a change is."""

        def batch(family: Family, files: list[str], moved: list[changes.Change]) -> Batch:
            own = {name: dict(rows[name]) for name in family}
            for table in {*map(table_in, files)}.difference(*own.values()):  # emptied, for want of rows to replace it
                owner = schema.tables[table].get("resource")
                own[owner if owner in own else family[0]][table] = 0
            roots = {root for tables in own.values() for root in tables}
            movers = {changes.resource_of(change) for change in moved}
            described = tables_of(schema, roots)
            return Batch(
                id=f"{time.time_ns()}-{uuid.uuid4().hex[:6]}",
                step=self._step,
                dataset=self._pipeline.dataset_name,
                schema=schema.name,
                partition=self.reading.partition.key if self.reading.partition else None,
                window=window_of(self.reading.partition),
                is_refresh=self.reading.refresh,
                reads=self.reading.reads(family),
                rows=own,
                tables=copy.deepcopy(described),
                files=files,
                changes=moved,
                read_as=_load_id(),
                placeholders={name: values for name, values in internals.placeholders().items() if name in described},
                unmoved=[name for name in family if movers.isdisjoint([None, *self.reading.reads([name])])],
            )

        def share(family: Family) -> tuple[Family, list[str], list[changes.Change]]:
            tables, reads = {table for name in family for table in rows[name]}, self.reading.reads(family)
            own_files = [file for file in files if table_in(file) in tables]
            return family, own_files, [change for change in moved if changes.resource_of(change) in reads]

        shares = [share(family) for family in turn]
        owned = sorted(file for _, own, _ in shares for file in own), sum(len(own) for _, _, own in shares)
        if owned != (files, len(moved)):
            shares = [([name for family in turn for name in family], files, moved)]
        batches = [batch(*each) for each in shares]
        for each in batches:
            self._store.take_files(each, internals.jobs_folder())
        return batches

    def _seal(self, batches: Sequence[Batch], schema: Schema, owners: Mapping[str, str], state: State) -> None:
        rows: Rows = {}
        for batch in batches:
            for name, tables in batch.rows.items() if not batch.is_loaded else ():
                rows[name] = rows.get(name, {}) | tables
        self.reading.overwrites.check_rows(rows, schema, owners, state)
        for batch in batches:
            if not batch.is_loaded:
                batch.load_ids = [_load_id()]
                self._store.save(batch)


@dataclass
class _Package:
    """One call of `pipeline.extract`.

    Attributes:
        source: Its copy of the source, whose selection changes with the turn.
        packing: What goes into it.
        state_at_start: The source's state before dlt began, and reset a part of it for a refresh.
        left: How many turns have not ended.
        files: Those that belong to a batch.
        spared: The tables that a refresh must not empty, although it reads their resources.
        owners: For each root table that had data before, the resource that dlt remembered as its writer.
    """

    source: DltSource
    packing: Packing
    state_at_start: State
    left: int
    files: set[str] = field(default_factory=set)
    spared: set[str] = field(default_factory=set)
    owners: dict[str, str] | None = None

    def packing_names(self) -> list[str]:
        read = [name for batch in self.packing.batches for name in batch.rows]
        return read + [name for turn in self.packing.turns for family in turn for name in family]


def _load_id() -> str:
    return dlt.current.load_package_state()["load_id"]
