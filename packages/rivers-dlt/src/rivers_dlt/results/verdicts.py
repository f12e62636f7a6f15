"""Turns what arrived, and what failed, into a verdict on each output."""

from collections.abc import Iterable, Mapping

from dlt.common.exceptions import DltException

import rivers_integration_kit as kit
from rivers_dlt.errors import reason_of
from rivers_dlt.plan.batches import Batch, format_of, table_in
from rivers_dlt.plan.refusals import disposition_of_table
from rivers_dlt.results.metadata import metadata_of

# These also remove the rows that a load does not hold, so an empty file changes the table.
_OVERWRITING = ("replace", "scd2", "cdc")
_TAKEN_BACK = (
    "A run on another machine took the load {} for broken while it ran, and may have removed some of its rows. Run one "
    'at a time, with a pool, and load the table anew with refresh="drop_data".'
)


class Verdicts:
    """One step's account, by the names of its resources.

    Args:
        ledger: Opened over the selected outputs.
        outputs: The name of each output, selected or not, by the name of its resource.
        step: The same for all attempts of the step.

    Attributes:
        results: What to yield. That happens later, so that no lock is held while the step's body runs.
        columns: For each resource, those that its source has now, where that is known.
        changed: The resources whose tables may have changed.
        spoilt: Those whose tables hold a part of a load, or were emptied for one that did not arrive.
    """

    def __init__(self, ledger: kit.Ledger, outputs: Mapping[str, str], step: str) -> None:
        self.results: list[kit.Result] = []
        self.columns: dict[str, list[kit.Column]] = {}
        self.changed: set[str] = set()
        self.spoilt: set[str] = set()
        self.log, self.step = ledger.log, step
        self._ledger, self.outputs = ledger, outputs
        selected = set(ledger.pending)
        self._unfinished = dict.fromkeys(name for name, output in outputs.items() if output in selected)
        self._arrived: dict[str, list[Batch]] = {}

    @property
    def unfinished(self) -> list[str]:
        return list(self._unfinished)

    @property
    def loaded(self) -> list[str]:
        return list(self._arrived)

    def skipped(self, name: str) -> None:
        del self._unfinished[name]
        self.results.append(self._ledger.untouched(self.outputs[name], 'its write_disposition is "skip"'))

    def has_locks(self) -> None:
        self._ledger.has_locks()

    def repeatable(self, names: Iterable[str]) -> None:
        self._ledger.repeatable([self.outputs[name] for name in names])

    def loading(self, batch: Batch, jobs: Mapping[str, int]) -> None:
        """dlt empties a table first, or appends job by job, so a kill from now on leaves bad data. `jobs`: by table."""
        for name, roots in batch.rows.items():
            replaces = any(disposition_of_table(batch.tables[root]) == "replace" for root in roots.keys() & batch.roots)
            if name in self._unfinished and (replaces or batch.is_refresh):
                self._ledger.overwriting(self.outputs[name], "a load that empties its table first has not finished")
            elif name in self._unfinished and any(
                sum(jobs.get(table["name"], 0) for table in batch.chain(root)) > 1
                for root in roots.keys() & {*batch.stamped, *batch.counted}
            ):
                self._ledger.overwriting(self.outputs[name], "a load that appends in several parts has not finished")

    def arrived(self, batch: Batch, failed_jobs: Mapping[str, str], *, is_whole: bool) -> None:
        """dlt has completed the batch's package. `failed_jobs` has the errors that it was told to ignore, by table."""
        for name in [name for name in batch.rows if name in self._unfinished]:
            self._arrived.setdefault(name, []).append(batch)
            if _changes_rows(batch, name):
                self.changed.add(name)
            tables = [table["name"] for root in batch.rows[name] for table in batch.chain(root)]
            reasons = [f"{table}: {failed_jobs[table]}" for table in tables if table in failed_jobs]
            if not is_whole:
                reasons.append(_TAKEN_BACK.format(batch.load_ids[0]))
            if reasons:
                del self._unfinished[name]
                self._ledger.failed(self.outputs[name], "\n".join(reasons), bad_data=True, retry=False)
            elif _finishes(batch, self.step):
                self._written(name)

    def failed(self, names: Iterable[str], error: Exception, advice: str = "", *, retry: bool = True) -> None:
        names = [name for name in names if name in self._unfinished]
        for name in names:
            del self._unfinished[name]
            is_bad = name in self.spoilt
            reason = f"{reason_of(error)}\n{advice}".strip()
            changed = is_bad or name in self.changed
            self._ledger.failed(self.outputs[name], reason, bad_data=is_bad, retry=retry, changed=changed)
        if names and isinstance(error, DltException):
            self._ledger.problem(f"dlt stopped in its {getattr(error, 'step', 'load')} step.", error)

    def _written(self, name: str) -> None:
        del self._unfinished[name]
        values = metadata_of(self._arrived[name], name, self._ledger.masker)
        rows, changed = values["dlt/rows_loaded"], name in self.changed
        output, columns = self.outputs[name], self.columns.get(name)
        self.results.append(self._ledger.written(output, values, rows_written=rows, columns=columns, changed=changed))


def _finishes(batch: Batch, step: str) -> bool:
    """Whether the batch stands for this step's own reading. If not, the step goes on to read the source."""
    # Reading a partition again whose rows have just arrived would append them twice.
    is_same_rows = batch.partition is not None and (batch.window is not None or not batch.changes)
    return batch.step == step or (is_same_rows and (batch.appends or bool(batch.stamped)))


def _changes_rows(batch: Batch, resource: str) -> bool:
    """False only when the resource's tables are certainly as they were."""
    if batch.is_refresh:
        return True
    for file in batch.files:
        if (root := table_in(file)) in batch.rows[resource]:
            # A query or an imported file has more rows than dlt has counted.
            is_uncounted = format_of(file) in ("model", "jsonl", "csv") or batch.normalized.get(root, 0) > 0
            if batch.rows[resource][root] or is_uncounted or disposition_of_table(batch.tables[root]) in _OVERWRITING:
                return True
    return False
