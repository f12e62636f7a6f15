"""Keeps what the journal knows in step with one ledger's verdicts."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from rivers_integration_kit import host
from rivers_integration_kit.errors import NoJournal
from rivers_integration_kit.steps import actions, alerts, data_versions, gate, schemas, unproven
from rivers_integration_kit.steps.outputs import About, about
from rivers_integration_kit.tables.partitions import partitions_of

P = ParamSpec("P")
T = TypeVar("T")


class History:
    """Outside a run it keeps nothing, and knows no version."""

    def __init__(self, context: host.Context | None, *, keeps_marks: bool) -> None:
        self._context = context if context and context.run_id else None
        self._partitions = gate.partitions_as_json(self._context) if self._context else []
        self._keeps_marks = keeps_marks
        self._drafts: dict[str, data_versions.Draft] = {}
        self._columns: dict[str, Any] = {}
        self._overwriting: set[str] = set()
        self._unproven: unproven.Unproven | None = None

    def enter_plain_asset(self, log: logging.Logger) -> None:
        """Do what a step of the kit has done before its body runs."""
        try:
            if self._context:
                outputs = gate.outputs_of(self._context) if self._keeps_marks else []
                self._call(gate.refuse_bad_input, outputs, self._partitions)
        except NoJournal:  # the asset made its resource itself, when the run had already begun
            log.warning("The gate and data versions are off here. Give the tool's resource to the CodeRepository.")
            self._context = None

    def may_write(self, outputs: Sequence[str]) -> None:
        self._drafts = self._call(data_versions.draft, outputs) or {}

    def has_locks(self) -> None:
        self._drafts |= self._call(data_versions.renew, self._drafts) or {}
        self._columns = self._call(schemas.read_ahead, list(self._drafts)) or {}

    def version_before(self, output: str) -> str | None:
        draft = self._drafts.get(output)
        return draft.recorded if draft and draft.was_true else None

    def written(self, output: str, *, changed: bool, version: str | None) -> str | None:
        """The data version to record."""
        self._overwriting.discard(output)
        return self._call(_written, output, self._partitions, self._drafts.pop(output, None), changed, version)

    def observed(self, output: str) -> str | None:
        """The data version that leaves the output as it is."""
        return self._call(data_versions.if_unchanged, output, self._drafts.pop(output, None))

    def overwriting(self, output: str, reason: str) -> None:
        if self._keeps_marks and output not in self.bad_outputs():
            self._call(gate.mark, output, self._partitions, reason)
            self._overwriting.add(output)

    @property
    def being_proven(self) -> Sequence[str]:
        return self._unproven.outputs if self._unproven else ()

    def begin_proof(self, outputs: Sequence[str]) -> None:
        if outputs and self._keeps_marks and self._context:
            self._unproven = unproven.Unproven.here(self._context.run_id or "", self._partitions, outputs)
            self._call(gate.add_note, self._unproven)

    def end_proof(self, untested: Collection[str]) -> None:
        for output in untested:
            self.bad(output, unproven.REASON)
        if note := self._unproven:
            self._unproven = None
            self._call(gate.remove_note, note)

    def is_unproven(self, output: str) -> bool:
        return unproven.REASON in (self._call(gate.reasons, output, self._partitions) or ())

    def close(self, not_written: Collection[str]) -> None:
        if drafts := {output: self._drafts[output] for output in not_written if output in self._drafts}:
            self._call(data_versions.withdraw, drafts)
        for output in self._overwriting:
            (self.good if output in not_written else self.untrue)(output)

    def bad(self, output: str, reason: str) -> None:
        self._overwriting.discard(output)
        self._call(_bad, output, self._partitions, reason if self._keeps_marks else None)

    def good(self, output: str) -> None:
        self._call(_good, output, self._partitions, self._keeps_marks)

    def compare_columns(self, output: str, columns: Mapping[str, str], *, strict: bool) -> schemas.Comparison:
        entry = self._columns.pop(output, None)
        return self._call(schemas.compare, output, self._partitions, columns, strict, entry) or schemas.Comparison()

    def about(self, output: str) -> About:
        return self._call(about, output) or About(None, None)

    def alert(self, raised: Sequence[alerts.Alert]) -> None:
        if raised:
            keys = [partition.key for partition in partitions_of(self._context)]
            self._call(alerts.queue, raised, "..".join(dict.fromkeys(keys[:1] + keys[-1:])) or None)

    def bad_outputs(self) -> set[str]:
        return (self._call(gate.marked, self._partitions) if self._keeps_marks else None) or set()

    def untrue(self, output: str) -> None:
        """The table is no longer what its last materialization says."""
        self._call(_untrue, output, self._partitions)

    def start_step(self, code_versions: Mapping[str, str | None]) -> set[str]:
        """Check the gate. Returns the outputs for which rivers would record another code version than these."""
        action = actions.running_action(self._context)
        is_gated = self._keeps_marks and (not action or action.effect == "loads")
        return self._call(_start_step, code_versions, self._partitions, is_gated) or set()

    def _call(self, function: Callable[Concatenate[host.Run, P], T], *args: P.args, **options: P.kwargs) -> T | None:
        return host.on_run(self._context, function, *args, **options) if self._context else None


def _start_step(
    run: host.Run, code_versions: Mapping[str, str | None], partitions: gate.Partitions, minds_marks: bool
) -> set[str]:
    host.prove_lead_rule()
    if minds_marks:
        gate.refuse_bad_input(run, list(code_versions), partitions)
    return {name for name, stored in run.code_versions(list(code_versions)).items() if stored != code_versions[name]}


def _written(
    run: host.Run,
    output: str,
    partitions: gate.Partitions,
    draft: data_versions.Draft | None,
    changed: bool,
    version: str | None,
) -> str | None:
    gate.unmark(run, output, partitions)
    run.show_as_missing(output, gate.keys_of(partitions), missing=False)
    if version:
        data_versions.announce(run, output, version)
    elif draft:
        version = draft.version if changed else data_versions.if_rewritten_alike(run, output, draft)
    return version


def _bad(run: host.Run, output: str, partitions: gate.Partitions, reason: str | None) -> None:
    if reason is None:
        gate.unmark(run, output, partitions)
    else:
        gate.mark(run, output, partitions, reason)
    _untrue(run, output, partitions)


def _good(run: host.Run, output: str, partitions: gate.Partitions, keeps_marks: bool) -> None:
    gate.unmark(run, output, partitions)
    if keeps_marks:
        schemas.mark_again(run, output)


def _untrue(run: host.Run, output: str, partitions: gate.Partitions) -> None:
    run.show_as_missing(output, gate.keys_of(partitions))
