"""What earlier runs left of a step's resources: batches in the pipeline's folder, and notes in the destination."""

import copy

from rivers_dlt.errors import Refused
from rivers_dlt.plan import changes
from rivers_dlt.plan.batches import Batch
from rivers_dlt.plan.cursors import State
from rivers_dlt.plan.reading import Reading
from rivers_dlt.results.verdicts import Verdicts
from rivers_dlt.run import recovery
from rivers_dlt.run.batch_store import BatchStore
from rivers_dlt.run.packages import Packages


class Backlog:
    """Only a run of a batch's own resources, in its own partition, loads it. So it is in nobody else's way.

    Attributes:
        superseded: Batches whose tables this step is about to drop, after which their notes can go.
    """

    def __init__(self, reading: Reading, packages: Packages, store: BatchStore, verdicts: Verdicts) -> None:
        self.superseded: list[Batch] = []
        self._reading, self._packages, self._store, self._verdicts = reading, packages, store, verdicts

    def due(self, state: State) -> list[Batch]:
        """Take back what broken loads wrote, and give the batches to load now. What cannot run gets its verdict."""
        reading, selected = self._reading, set(self._verdicts.unfinished)
        batches, doubts = self._gather(selected)
        state, due = copy.deepcopy(state), []
        for batch in batches:
            is_own = batch.partition == (reading.partition.key if reading.partition else None)
            names = [name for name in self._verdicts.unfinished if name in batch.rows]
            if not names or batch.schema != reading.source.schema.name or not (is_own or batch.id in doubts):
                continue
            if reading.refresh and selected >= batch.rows.keys():
                self._store.discard(batch)
                self.superseded.append(batch)
            elif refusal := doubts.get(batch.id) or self._refusal(batch, selected, is_own=is_own):
                if doubts.get(batch.id) and is_own:
                    self._verdicts.spoilt.update(names)
                self._verdicts.failed(names, refusal)
            elif is_own and self._is_due(batch, state):
                due.append(batch)
        return due

    def _gather(self, selected: set[str]) -> tuple[list[Batch], dict[str, Refused | None]]:
        """All batches, oldest first, and for each note that concerns this run what is in doubt."""
        partition, schema, dataset = self._reading.partition, self._reading.source.schema, self._packages.dataset
        local = {batch.id: batch for batch in self._store.all() if batch.dataset == dataset}
        with self._packages.connected(schema.name, writes=True) as destination:
            notes = recovery.recover(destination, self._store, selected, partition, schema.name)
            for batch in local.values():
                recovery.learn(destination, batch, notes.get(batch.id))
                batch.is_loaded = batch.is_loaded or any(map(self._packages.has_loaded, batch.load_ids[-1:]))
            doubts = {
                key: recovery.doubt(destination, noted, has_files=key in local)
                for key, noted in notes.items()
                if noted.overlaps(partition) and not (key in local and local[key].is_loaded)
            }
        return [batch for _, batch in sorted((notes | local).items())], doubts

    def _refusal(self, batch: Batch, selected: set[str], *, is_own: bool) -> Refused | None:
        if batch.is_loaded:
            return None
        if not is_own:
            what = f"the partition {batch.partition}" if batch.partition else "it without a partition"
            reason = f"A load broke off after it had filled {', '.join(batch.arrived)}. Run {what} first."
            return Refused(reason) if batch.arrived else None
        has_rows = (self._store.has(batch) or batch.arrived) and not batch.only_replaces
        if has_rows and (absent := ", ".join(sorted(batch.rows.keys() - selected))):
            return Refused(f"Rows of an earlier run wait to be loaded together with {absent}. Select that too.")
        return None

    def _is_due(self, batch: Batch, state: State) -> bool:
        """`state` is the source's, as it will be after the batches before this one."""
        if batch.is_loaded:
            return True
        store, is_local = self._store, self._store.has(batch)
        is_needless = batch.is_refresh or (batch.only_replaces and batch.step != self._verdicts.step)
        # A batch that stays with dlt, and is neither pending nor loaded, was aborted by the user.
        if is_needless or batch.stays or not (is_local or batch.arrived):
            store.discard(batch)
            return False
        if not (conflicts := changes.conflicts(state, batch.changes)):
            changes.apply(state, batch.changes)
            return True
        if is_local and any("incremental" in change["path"] for change in conflicts):
            self._verdicts.log.warning(
                f"Another run has read on from the same cursor, so waiting rows are set aside: {store.reject(batch)}"
            )
        elif is_local:
            reason = (
                "Rows wait to be loaded here, but another machine has moved the source's state since. If the source "
                f"gave that run the same rows, delete {store.folder_of(batch)}. If not, delete only "
                f"{store.changes_of(batch)}, and they are loaded."
            )
            self._verdicts.failed(list(batch.rows), Refused(reason))
        return False
