"""One step's run of a pipeline: what earlier runs left, and then the selected resources."""

from collections.abc import Sequence

from dlt import Pipeline
from dlt.common.exceptions import DltException

import rivers_integration_kit as kit
from rivers_dlt.compat.cursor_bounds import Window
from rivers_dlt.definition.tables import Target
from rivers_dlt.errors import Refused, raise_if_stop
from rivers_dlt.plan.batches import Batch, window_of
from rivers_dlt.plan.cursors import State
from rivers_dlt.plan.reading import Reading
from rivers_dlt.plan.receipts import span_of
from rivers_dlt.plan.refusals import disposition_of
from rivers_dlt.results.verdicts import Verdicts
from rivers_dlt.run import recovery, spent_iterators
from rivers_dlt.run.backlog import Backlog
from rivers_dlt.run.batch_store import BatchStore
from rivers_dlt.run.delivery import Blocked, Delivery
from rivers_dlt.run.destination import keeps_notes
from rivers_dlt.run.extraction import Extraction, Packing
from rivers_dlt.run.packages import Packages
from rivers_dlt.run.progress import Progress
from rivers_dlt.run.samples import Sampler
from rivers_dlt.run.unnoted import Unnoted

_REFRESHED = "dlt/refreshed"


class Run:
    """Gives each selected output its verdict.

    Args:
        pipeline: The pipeline, locked.
        target: Where it writes.
        progress: Its collector.
        partition: The step's partition.
        verdicts: The step's account.
        journal: rivers' own.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        target: Target,
        progress: Progress,
        partition: kit.Partition | None,
        verdicts: Verdicts,
        journal: kit.Journal,
    ) -> None:
        self._pipeline, self._progress, self._partition, self._verdicts = pipeline, progress, partition, verdicts
        self._packages = Packages(pipeline, target, progress, verdicts.log)
        self._store, self._journal = BatchStore(pipeline), journal
        self._unnoted = Unnoted(journal, verdicts.outputs, self._packages, self._store)
        self._has_notes = self._may_repeat = False

    def catch_up(self) -> bool:
        """Leave no package pending, and restore the state. False when the pipeline cannot go on."""
        packages = self._packages
        try:
            packages.folder.mend()
            batches = self._store.all()
            self._release_interrupted(batches)
            if packages.must_be_loaded(batches):
                self._finish_pending(batches)
            else:
                packages.folder.roll_back()
            with packages.connected() as destination:
                self._restore_state()
                self._has_notes = bool(destination.notes.read())
                self._may_repeat = self._unnoted.may_exist(destination)
                if self._partition:
                    span = span_of(self._partition.key, window_of(self._partition))
                    self._may_repeat |= bool(destination.receipts.read(span))
        except (DltException, Refused) as error:
            raise_if_stop(error)
            self._verdicts.failed(self._verdicts.unfinished, error, packages.advice_on_pending())
            return False
        return True

    def load(self, reading: Reading, window: Window | None, *, is_full_refresh: bool) -> None:
        """Load the batches that wait for the selected resources, and read those that still have no verdict."""
        verdicts, store = self._verdicts, self._store
        for name in verdicts.unfinished:
            if name not in reading.resources:
                verdicts.failed([name], Refused(f"the source of this run has no resource {name}"))
            elif disposition_of(reading.resources[name]) == "skip":
                verdicts.skipped(name)
        extraction = Extraction(reading, self._pipeline, store, self._progress, window, verdicts.step)
        state = extraction.state()
        if is_full_refresh:
            self._check_full_refresh(reading, state)
        verdicts.repeatable(name for name in verdicts.unfinished if reading.is_repeatable(name, state))
        sampler = Sampler(self._journal, reading, self._packages.target.schema, store)
        backlog = Backlog(reading, self._packages, store, verdicts)
        try:
            has_backlog = self._has_notes or bool(store.all())
            may_repeat = has_backlog or self._may_repeat
            parts = extraction, self._packages, store, verdicts, self._unnoted, sampler
            delivery = Delivery(*parts, backlog.superseded, may_repeat=may_repeat)
            if has_backlog:
                delivery.send(Packing(backlog.due(state), []))
            delivery.send(Packing([], reading.turns(verdicts.unfinished, extraction.state(), spent_iterators.has_one)))
        except Blocked:
            verdicts.failed(verdicts.unfinished, Refused("not loaded, because another package could not be"))
        except (DltException, Refused) as error:
            raise_if_stop(error)
            verdicts.failed(verdicts.unfinished, error)
        for name in verdicts.loaded if is_full_refresh else ():
            self._journal.write(verdicts.outputs[name], _REFRESHED, self._refresh_id)

    @property
    def _refresh_id(self) -> list[str | None]:
        return [self._verdicts.step, self._partition.key if self._partition else None, str(self._packages.target.place)]

    def _check_full_refresh(self, reading: Reading, state: State) -> None:
        """The user has only pressed a button, so it may wipe no row that the source cannot give again."""
        schemas, name = self._pipeline.schemas, reading.source.schema.name
        tables = schemas[name].data_tables(seen_data_only=True) if name in schemas else []
        filled = {table.get("resource") for table in tables}
        for resource in self._verdicts.unfinished:
            if self._journal.read(self._verdicts.outputs[resource], _REFRESHED) == self._refresh_id:
                reason = (
                    f"The step loads {resource} more than once, and its table now has only the rows of the first load. "
                    "Materialize it to add the others, with their cursors reset if they have any."
                )
                self._verdicts.spoilt.add(resource)
                self._verdicts.failed([resource], Refused(reason), retry=False)
            elif resource in filled and (loss := reading.lost_by_refresh(resource, state)):
                advice = 'To empty it all the same, pass refresh="drop_data" to load(), or in run_options.'
                self._verdicts.failed([resource], Refused(f"{loss} {advice}"), retry=False)

    def _restore_state(self) -> None:
        """Take the cursors from the destination, if it has newer ones than this machine."""
        if self._pipeline.config.restore_from_destination and not self._pipeline.dev_mode:
            with self._store.sheltering(), self._packages.folder.restoring():
                self._pipeline.sync_destination()

    def _release_interrupted(self, batches: Sequence[Batch]) -> None:
        """dlt cannot finish a package without a risk of doubled rows, so the notes decide, as if it were lost."""
        staying = [batch for batch in batches if batch.stays]
        interrupted = self._packages.interrupted() if staying and keeps_notes(self._pipeline) else {}
        for batch in staying:
            if batch.load_ids[0] in interrupted:
                batch.stays = False
                self._store.save(batch)

    def _finish_pending(self, batches: Sequence[Batch]) -> None:
        packages = self._packages
        packages.check_pending(batches)
        # dlt's restore deletes pending packages when it finds no dataset. That is right if the user dropped it to
        # start again, but not if it has yet to be created.
        if not self._pipeline.first_run:
            with packages.connected():
                self._restore_state()
        if pending := packages.pending():
            self._verdicts.log.info(f"Loading what an earlier attempt or run left pending: {', '.join(pending)}")
            self._verdicts.changed.update(self._verdicts.unfinished)
            with packages.loading(converted=packages.normalize("pending packages", [])):
                if own := [batch for batch in batches if not set(batch.load_ids).isdisjoint(pending)]:
                    with packages.connected(own[0].schema, locks=False) as there:
                        recovery.put_notes(there, own)  # their own run may not have got that far
                        self._unnoted.sending(there, own)
                packages.load("pending packages")
