"""Gets batches into the destination, so that one which fails harms no other, and leaves its table as it was."""

from collections.abc import Sequence

from dlt.common.exceptions import DltException

from rivers_dlt.compat import stored_schema
from rivers_dlt.definition.sources import grouped
from rivers_dlt.errors import Refused, culprit_of, is_interrupt, is_of_the_machine, raise_if_stop, reason_of, table_of
from rivers_dlt.plan.batches import Batch
from rivers_dlt.plan.plan import split
from rivers_dlt.results.damage import damage_of
from rivers_dlt.results.verdicts import Verdicts
from rivers_dlt.run import recovery, repeats
from rivers_dlt.run.batch_store import BatchStore
from rivers_dlt.run.destination import Destination
from rivers_dlt.run.extraction import Extraction, Packing
from rivers_dlt.run.packages import Packages
from rivers_dlt.run.samples import Sampler
from rivers_dlt.run.unnoted import Unnoted


class Blocked(Exception):
    """Nothing more can be loaded in this attempt."""


class Delivery:
    """`superseded` are earlier batches, whose notes go when a refresh has been loaded. `may_repeat`: an earlier run
    may have read the same rows.
    """

    def __init__(
        self,
        extraction: Extraction,
        packages: Packages,
        store: BatchStore,
        verdicts: Verdicts,
        unnoted: Unnoted,
        sampler: Sampler,
        superseded: Sequence[Batch],
        *,
        may_repeat: bool,
    ) -> None:
        self._extraction, self._packages, self._store = extraction, packages, store
        self._verdicts, self._unnoted, self._superseded = verdicts, unnoted, superseded
        self._sampler, self._may_repeat = sampler, may_repeat
        self._earlier: list[Batch] = []

    def send(self, packing: Packing, *, is_first_try: bool = True) -> None:
        """Load it as one package. If that fails, send it in two parts, until what is at fault fails alone."""
        self._pack(packing)
        if self._may_repeat and is_first_try and packing.batches and self._sift(packing):
            self._pack(packing)
        if not (batches := packing.batches):
            return
        try:
            return self._load(batches)
        except DltException as raised:
            error = raised
        is_loading = getattr(error, "step", "load") == "load"
        try:
            self._undo(batches, error, is_loading=is_loading)
        finally:
            if is_interrupt(error):  # no verdict would leave the gate open
                self._verdicts.failed(sorted(self._verdicts.spoilt), Refused("the load was stopped halfway"))
            raise_if_stop(error)
        groups = grouped(batches, Batch.ties)
        if len(groups) == 1 or (is_of_the_machine(error) and not is_loading):
            return self._give_up(batches, error, rejects=not (is_loading or is_of_the_machine(error)))
        self._verdicts.log.warning(f"The package failed, so its parts are loaded apart: {reason_of(error)}")
        for group in [group for group in groups if any(batch.counted for batch in group)]:  # a part of it has arrived
            self._give_up(group, error, rejects=False)
            groups.remove(group)
        table = table_of(error) if is_first_try else None  # after that, halving bounds the number of tries
        for part in split(groups, lambda batch: table in batch.tables):
            self.send(Packing(part, []), is_first_try=False)

    def _pack(self, packing: Packing) -> None:
        """A failure drops dlt's package. The next takes the batches that were read, and goes on after the culprit."""
        while packing.batches or packing.turns:
            self._packages.folder.checkpoint()
            try:
                return self._extraction.pack(packing)
            except DltException as error:
                self._packages.folder.roll_back()
                raise_if_stop(error)
                self._blame(packing, error)

    def _sift(self, packing: Packing) -> bool:
        """Leave out the rows that have arrived before. If there are any, the package is dropped, and it gives True."""
        batches, verdicts, has_left_out = list(packing.batches), self._verdicts, False
        with self._packages.connected(batches[0].schema) as there:
            for group in grouped(batches, Batch.ties):
                try:
                    found = [(batch, self._repeated(there, batch)) for batch in group]
                except Refused as refusal:
                    verdicts.failed(_names(group), refusal, retry=False)
                    packing.batches[:] = [batch for batch in packing.batches if batch not in group]
                    has_left_out = True
                    continue
                for batch, root in [(batch, root) for batch, roots in found for root in roots]:
                    verdicts.log.info(f"{root} already has the {batch.count(root):,} rows of this reading.")
                    verdicts.changed.update(batch.writers(root))  # the run that loaded them may have no record
                    batch.leave_out(root)
                    has_left_out = True
        if has_left_out:
            self._packages.folder.roll_back()
        return has_left_out

    def _repeated(self, destination: Destination, batch: Batch) -> list[str]:
        unnoted = self._unnoted.repeated(destination, batch)
        return list(dict.fromkeys([*unnoted, *repeats.repeated(destination, self._store, batch, self._earlier)]))

    def _blame(self, packing: Packing, error: DltException) -> None:
        turn, packing.reading, culprit = packing.reading, [], culprit_of(error)
        if turn:
            guilty = [family for family in turn if len(turn) == 1 or culprit in self._extraction.reading.reads(family)]
            self._verdicts.failed([name for family in guilty for name in family], error)
            # Apart, none is read a third time for the fault of another.
            packing.turns[:0] = [[family] for family in turn if family not in guilty]
            return
        for group in grouped(packing.batches, Batch.ties):
            if any(culprit in batch.rows for batch in group):
                packing.batches[:] = [batch for batch in packing.batches if batch not in group]
                self._verdicts.failed(_names(group), error)
                for batch in group:
                    if batch.step == self._verdicts.step or not self._store.has(batch):
                        self._store.discard(batch)
                    else:
                        self._store.reject(batch)
                return
        raise error

    def _load(self, batches: Sequence[Batch]) -> None:
        what, packages = ", ".join(_names(batches)), self._packages
        fresh = [batch for batch in batches if not batch.is_loaded]
        superseded = self._superseded if any(batch.is_refresh for batch in fresh) else ()
        concluded = [*batches, *superseded]
        taken_back: list[Batch] = []
        converted = packages.normalize(what, fresh)
        if packages.pending():
            with packages.loading(converted=converted), packages.connected(batches[0].schema, locks=False) as there:
                if there.keeps_notes:
                    stored_schema.make_newest(there.client)
                notes = recovery.announce(there, self._store, fresh)
                self._unnoted.sending(there, fresh)
                jobs = packages.jobs()
                for batch in fresh:
                    self._verdicts.loading(batch, jobs)
                recovery.empty(there, superseded)
                packages.load(what)
                self._unnoted.sent(there, batches)
                repeats.sign(there, batches)
                taken_back = recovery.conclude(there, concluded, notes)
        elif any(batch.is_loaded or batch.arrived for batch in batches):
            with packages.connected(batches[0].schema, writes=True) as there:
                self._unnoted.sent(there, batches)
                repeats.sign(there, batches)
                recovery.conclude(there, concluded, {})
        elif any(batch.files for batch in batches):
            raise Refused(f"dlt dropped the package {batches[0].load_ids[0]}, although it had rows")
        packages.folder.commit()  # dlt does not load a package that it finds empty
        failed_jobs = packages.failed_jobs(batches)
        verdicts = self._verdicts
        for batch in batches:
            for name in batch.rows.keys() & verdicts.unfinished:
                if columns := self._sampler.columns(batch, name, verdicts.outputs[name]):
                    verdicts.columns[name] = columns
            verdicts.arrived(batch, failed_jobs, is_whole=batch not in taken_back)
            self._store.discard(batch)
        self._earlier += [batch for batch in batches if batch.step != self._verdicts.step]

    def _undo(self, batches: Sequence[Batch], error: DltException, *, is_loading: bool) -> None:
        """Make a package that failed as if it had not been, as far as the destination allows."""
        packages, verdicts = self._packages, self._verdicts
        fresh = [batch for batch in batches if not batch.is_loaded]
        damage = damage_of(fresh, *packages.progress_of(fresh))
        verdicts.changed |= damage.emptied | damage.merged
        verdicts.spoilt |= damage.emptied | damage.appended
        if is_loading and any(batch.stays for batch in fresh):
            # Once dlt has aborted it halfway, another attempt would write the same rows again.
            verdicts.failed(_names(batches), error, packages.advice_on_pending(), retry=bool(packages.pending()))
            raise Blocked
        packages.folder.roll_back()
        if not is_loading:
            return
        try:
            with packages.connected(batches[0].schema, writes=True) as destination:
                notes = recovery.recover(destination, self._store)
                for batch in fresh:
                    recovery.learn(destination, batch, notes.get(batch.id))
        except DltException as down:
            verdicts.log.warning(f"The destination cannot be asked what has arrived: {reason_of(down)}")
            self._give_up(batches, error, rejects=False)
            raise Blocked from None
        verdicts.spoilt -= damage.appended - damage.emptied
        verdicts.spoilt.update(_names([batch for batch in fresh if batch.counted]))
        verdicts.changed.update(_names([batch for batch in fresh if batch.arrived or batch.is_loaded]))

    def _give_up(self, batches: Sequence[Batch], error: DltException, *, rejects: bool) -> None:
        for batch in batches:
            advice = ""
            if rejects and self._store.has(batch):
                advice = f"Nothing was loaded. The extracted rows are in {self._store.reject(batch)}."
            elif not (batch.only_replaces or batch.counted):
                advice = (
                    "The rows wait, and the next attempt or run of this resource loads them first. To have the source "
                    f"read again instead, delete {self._store.folder_of(batch)}."
                )
            self._verdicts.failed(list(batch.rows), error, advice)


def _names(batches: Sequence[Batch]) -> list[str]:
    return [name for batch in batches for name in batch.rows]
