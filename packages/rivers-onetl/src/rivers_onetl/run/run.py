"""What every transfer does around its work: lock the target, hold the mark, and give rivers the verdict."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from etl_entities.hwm import HWM

import rivers_integration_kit as kit
from rivers_onetl.compat.internals import without_process
from rivers_onetl.errors import OnetlError, reason_of
from rivers_onetl.results import metadata
from rivers_onetl.results.verdicts import Progress
from rivers_onetl.run import secrets
from rivers_onetl.state.marks import Mark, MarkStore, Owner, mark_name


@dataclass
class Run:
    """One transfer for one output.

    Attributes:
        store: Opens the store of marks.
        rolling_target: Each run may write another target, and go on from the same mark.
        from_start: The mark is reset first.
        can_resume: A later attempt may be able to tell which rows of this one have arrived.
        is_repeatable: It can also follow one that has finished.
        refused: No attempt will write until the user has acted.
    """

    context: kit.Context
    output: str
    store: Callable[[], MarkStore]
    timeout: float | None
    gate: kit.Gate
    rolling_target: bool
    from_start: bool
    progress: Progress = field(default_factory=Progress)
    can_resume: bool = False
    is_repeatable: bool = False
    refused: bool = False
    mark: Mark | None = None
    limit: kit.TimeLimit = field(init=False)
    _closed_gate: bool = field(default=False, init=False)

    def run(
        self, target: str, address: kit.TableAddress | str, models: list[Any], work: Callable[[kit.Ledger], kit.Result]
    ) -> kit.Result:
        secrets.learn(models)
        with kit.Ledger(self.context, [self.output], title="onETL failed", error=OnetlError, gate=self.gate) as ledger:
            secrets.teach(ledger.masker)
            if self.is_repeatable:
                ledger.repeatable([self.output])
            try:
                with kit.locked(tables=[address], log=ledger.log):
                    ledger.has_locks()
                    self.limit = kit.TimeLimit(self.timeout, "The transfer")
                    return work(ledger)
            except Exception as error:
                secrets.teach(ledger.masker)  # those of the store, and of connections that a transform made
                done = self.progress
                if not done.bad_data:
                    self._reopen_gate(ledger)
                retry = not self.refused and (self.can_resume or not done.unmarked)
                ledger.failed(self.output, reason_of(error), bad_data=done.bad_data, retry=retry, changed=done.changed)
                ledger.problem(" ".join([*done.told(target), *self._mark_told()]), error)
        raise AssertionError("the ledger raises on a failure")

    def writing(self, ledger: kit.Ledger, target: str) -> None:
        """Close the gate before the first write, since a kill could leave a part of it and tell nobody."""
        self._closed_gate = self.output not in ledger.bad_outputs()
        ledger.overwriting(self.output, f"{target} is being written, or was left half written")

    def _reopen_gate(self, ledger: kit.Ledger) -> None:
        """This transfer left no part behind. What an earlier one has left is still bad data."""
        if self._closed_gate:
            ledger.passed(self.output)

    def mark_name(self, hwm: HWM[Any] | None, partition: str | None = None) -> str | None:
        """The name in the store, by which any machine finds the mark."""
        if hwm is None:
            return None
        stem = without_process(hwm.name)
        return mark_name(stem if stem == hwm.name else f"{stem}#{self.output}", partition)

    @contextlib.contextmanager
    def holding(self, name: str | None, hwm: HWM[Any] | None, owner: Owner) -> Iterator[HWM[Any] | None]:
        """Keep the stored mark for `hwm`, if any, in `self.mark`. Gives where it stands."""
        if name is None or hwm is None:
            yield None
            return
        store = self.store()
        with store.open(name, self.context.log) as mark:
            mark.check(hwm, owner, rolling_target=self.rolling_target)
            if self.from_start:
                store.start_again(mark, self.context.run_id or "", owner)
                self.context.log.info(f"The mark {name} is reset. This run reads everything, and adds what is missing.")
            self.mark = mark
            yield mark.saved.hwm

    def written(
        self,
        ledger: kit.Ledger,
        target: str,
        facts: dict[str, Any],
        rows: int | None = None,
        columns: list[kit.Column] | None = None,
    ) -> kit.Result:
        facts = {"onetl/target": target, **facts, **self._mark_metadata()}
        return ledger.written(self.output, facts, rows_written=rows, columns=columns, changed=self.progress.changed)

    def not_written(self, ledger: kit.Ledger, why: str) -> kit.Result:
        """The result when onETL has left the target alone."""
        self.progress = Progress()
        self._reopen_gate(ledger)
        if self.context.is_multi_asset:
            return ledger.untouched(self.output, why, self._mark_metadata())
        # rivers' workers crash on an Observation from a plain asset, and record any other result as written.
        raise OnetlError(
            f"{why}. A plain asset cannot succeed without a materialization. "
            "In rivers_integration_kit.multi_asset() this is an observation."
        )

    def _mark_metadata(self) -> dict[str, Any]:
        return metadata.of_mark(self.mark.name, self.mark.saved.hwm) if self.mark else {}

    def _mark_told(self) -> list[str]:
        if not self.mark:
            return []
        value = metadata.shown(self.mark.saved.hwm)
        return [f"The mark {self.mark.name} is {'not set' if value is None else f'at {value}'}."]


def output_of(context: kit.Context, output: str | None) -> str:
    """The output that a transfer writes. In a multi-asset a guess could record one table under another's name."""
    selected = context.output_selection if context.is_multi_asset else [context.asset_name]
    if output is None and context.is_multi_asset:
        raise ValueError(f"In a multi-asset, say which output this transfer writes: output={selected[0]!r}.")
    if output is not None and output not in selected:
        raise ValueError(
            f"This run did not select {output!r}, only {', '.join(selected)}. "
            "Transfer only the outputs in context.output_selection."
        )
    return output or context.asset_name
