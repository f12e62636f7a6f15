"""Turns what a tool reports into rivers' results, and what it does not report into an error."""

import contextvars
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError, ToolTimeout
from rivers_integration_kit.process.iteration import Stopped, current_stopper
from rivers_integration_kit.secrets.masker import Masker
from rivers_integration_kit.steps import schemas
from rivers_integration_kit.steps.account import Failure, account_of
from rivers_integration_kit.steps.alerts import Alert
from rivers_integration_kit.steps.history import History
from rivers_integration_kit.steps.metadata import Result, masked, of_edited_code
from rivers_integration_kit.steps.options import Gate
from rivers_integration_kit.tables.columns import Column, column_schema
from rivers_integration_kit.tables.summary import TestResult, summary

PROGRESS_EVERY = 30.0
_LONGEST_REASON, _MOST_REASONS = 12_000, 50
# rivers stores a step's error once for each output that failed, so their product is what must be bounded.
_ALL_COPIES, _SHORTEST_ERROR, _FEW_NAMES = 10_000_000, 2_000, 5


class Ledger:
    """The account of one run of a tool. Leaving the block raises, unless every output succeeded.

    Inside the block the log is masked, and gets a line of progress twice a minute.

    Args:
        context: The step's context, or None outside a step.
        outputs: The outputs that this run must write.
        title: The error's first line, such as "dbt build failed". It can be changed later.
        error: The class of the error.
        log: Where to log when there is no context.
        read_only: The command cannot write, as when it only tests. Data versions then stay as they are.
        gate: For a plain asset, where entering the block checks the gate. A step of the kit has its own setting.

    Attributes:
        masker: The step's masker. Give it to `resolve` and to `Process`.
        log: The step's log.
        unreported: The reason given for outputs that the tool said nothing about.
    """

    def __init__(
        self,
        context: host.Context | None,
        outputs: Iterable[str],
        *,
        title: str,
        error: type[ToolError] = ToolError,
        log: logging.Logger | None = None,
        read_only: bool = False,
        gate: Gate = "bad_data",
    ) -> None:
        self.title = title
        self._account, self._error, self._read_only = account_of(context), error, read_only
        self.masker = self._account.masker if self._account else Masker()
        self.log = context.log if context else log or logging.getLogger(__name__)
        self.unreported = "the tool did not report it as written"
        self._history = History(context, keeps_marks=(self._account.gate if self._account else gate) != "never")
        self._pending = dict.fromkeys(outputs)
        self._total = len(self._pending)
        self._failures: dict[str, list[str]] = {}
        self._maybe_changed: set[str] = set()
        self._tests: dict[str, list[TestResult]] = {}
        self._problems: list[str] = []
        self._cause: BaseException | None = None
        self._closed = threading.Event()
        if self._account:
            for output in self._pending:
                self._account.of(output).opened(output)

    @property
    def pending(self) -> list[str]:
        """The outputs that have no verdict yet."""
        return list(self._pending)

    def bad_outputs(self) -> set[str]:
        """The assets that the gate now knows to hold bad data, in this partition and from whichever run."""
        return self._history.bad_outputs()

    def log_of(self, output: str) -> logging.Logger:
        """The log of the step that has this output. It differs from `log` in a shared run."""
        return self._account.of(output).log if self._account else self.log

    def has_locks(self) -> None:
        """Call this after the wait for the tables' locks. What another run recorded meanwhile is about to be untrue."""
        self._history.has_locks()

    def version_before(self, output: str) -> str | None:
        """A pending output's data version. None if a write may have gone unrecorded, or is under way."""
        return self._history.version_before(output)

    def written(
        self,
        output: str,
        metadata: Mapping[str, Any] | None = None,
        *,
        rows_written: int | None = None,
        columns: Sequence[Column] | None = None,
        data_version: str | None = None,
        changed: bool = True,
        edited: bool = False,
    ) -> Result:
        """The tool said that it wrote this output, which opens the gate for it. Yield the result.

        Args:
            output: The output's name.
            metadata: It is masked. A value of None is left out, and a list or a dict becomes JSON.
            rows_written: Recorded as `table/rows_written`. Give it whenever the tool tells.
            columns: They are compared with the last load's, and are `rivers/schema` unless `metadata` has that key.
                Where the target keeps old columns, give the source's.
            data_version: The tool's own version of the data, if it has one.
            changed: False when the tool certainly changed no row. The output then keeps its data version.
            edited: The code that ran is not the code that the definitions loaded. The asset then shows as missing.
        """
        change, _, refusal = self._compare(output, columns or ())
        if refusal:
            self.failed(output, refusal, bad_data=True, retry=False)
            withheld = rs.Observation(output_name=output)
            assert self._account  # only a step of the kit can refuse
            self._account.of(output).left_alone(output, withheld)
            return withheld
        self._settle(output, "written")
        values = self._masked(
            {  # the web UI shows only the first six
                "table/schema_change": change and change.as_metadata(),
                "table/summary": self._summary(output, columns or ()),
                "table/rows_written": rows_written,
                **(metadata or {}),
            }
        )
        if columns and "rivers/schema" not in values:
            values["rivers/schema"] = column_schema(columns, self.masker)
        version = self._history.written(output, changed=changed, version=data_version)
        if self._account:
            self._account.of(output).written(output, edited=edited)
        if edited:
            self._history.untrue(output)
            return of_edited_code(output, values)
        return rs.Materialization(output_name=output, metadata=values, data_version=version)

    def untouched(
        self, output: str, reason: str, metadata: Mapping[str, Any] | None = None, *, spoiled: bool = False
    ) -> rs.Observation:
        """The tool rightly left this output alone. Yield the result: it is a success, but no materialization.

        The asset stays as fresh or as stale as it was. The result is recorded when the step ends, unless another run in
        the same step has written the output or failed to. With `spoiled`, the tool put rows there that are not the
        real ones, such as a sample, and the asset shows as missing.
        """
        self._settle(output, f"not written: {reason}")
        tested = self._summary(output, ()) if output in self._tests else None
        values = self._masked({"reason": reason, "table/summary": tested, **(metadata or {})})
        if spoiled:
            self._history.untrue(output)
        version = None if spoiled else self._history.observed(output)
        result = rs.Observation(output_name=output, metadata=values, data_version=version)
        if self._account:
            self._account.of(output).left_alone(output, result)
        return result

    def overwriting(self, output: str, reason: str) -> None:
        """The tool is about to write this output in place, so a kill would leave it half written.

        It counts as bad data, for `reason`, until it is `written`, or `failed` with `changed=False`.
        """
        self._history.overwriting(output, self._brief(reason, _SHORTEST_ERROR))

    def begin_proof(self, outputs: Iterable[str]) -> None:
        """The tool is about to write these outputs and then test them. Call `end_proof` once it has ended.

        If the step is stopped or killed before that, each of them that has no result counts as bad data.
        """
        self._history.begin_proof(list(outputs))

    def end_proof(self, untested: Collection[str] = ()) -> None:
        """The tool may have written `untested`, and did not get to all of their tests. They count as bad data."""
        self._history.end_proof(untested)
        if self._account:
            for output in untested:
                self._account.of(output).failed(output, bad_data=True)

    def is_unproven(self, output: str) -> bool:
        """Whether it counts as bad data because its tests may not have run. They must then all pass."""
        return self._history.is_unproven(output)

    def repeatable(self, outputs: Iterable[str]) -> None:
        """Wherever the tool is killed, running these outputs again writes no row twice. Say so before it starts.

        Only they are retried after their pod has died.
        """
        if self._account:
            self._account.repeatable(list(outputs))

    def tested(self, output: str, results: Iterable[TestResult]) -> None:
        """These tests of the output have run. They go into its summary and raise alerts, but give no verdict."""
        results = [result._replace(name=self.masker.mask(result.name, words=False)) for result in results]
        self._tests.setdefault(output, []).extend(results)
        self._alert(
            output,
            [
                Alert("test_warned" if status == "warn" else "test_failed", output, name, failures)
                for name, status, failures in results
                if status in ("warn", "fail", "error")
            ],
        )

    def passed(self, output: str) -> None:
        """The tests that failed for this output have passed, which opens the gate for it. It still needs a verdict."""
        self._history.good(output)

    def failed(
        self,
        output: str,
        reason: str,
        *,
        bad_data: bool = False,
        retry: bool = True,
        changed: bool = True,
        edited: bool = False,
        columns: Sequence[Column] = (),
    ) -> None:
        """This output failed. It can be said more than once, and of an output of an earlier run in the same step.

        Args:
            output: The output's name.
            reason: The tool's own words.
            bad_data: The target now holds data known to be bad, which closes the gate until it is good again.
            retry: False when running the output again could write its rows twice. The step is then not retried.
            changed: False when the tool certainly changed no row.
            edited: As for `written`.
            columns: The source's, when the load failed because the table cannot take them. A change then raises its
                alert, and can be accepted, before the load is tried again.
        """
        if columns:
            change, _, refusal = self._compare(output, columns)
            reason = "\n".join(filter(None, [reason, refusal or (change and schemas.warning(change))]))
        self._failures.setdefault(output, []).append(reason)
        if changed:
            self._maybe_changed.add(output)
        if bad_data:
            self._history.bad(output, self._brief(self._reason(output), _SHORTEST_ERROR))
        elif edited and changed:
            self._history.untrue(output)
        if self._account:
            self._account.of(output).failed(output, bad_data=bad_data, retry=retry)
        if output in self._pending:
            self._settle(output, "failed")

    def problem(self, reason: str, cause: BaseException | None = None) -> None:
        """The run failed in a way that belongs to no one output."""
        self._problems.append(reason)
        self._cause = cause or self._cause

    def __enter__(self) -> Self:
        if not self._account:
            self._history.enter_plain_asset(self.log)
        if not self._read_only:
            self._history.may_write(self.pending)
        if self._account:
            self._account.starting(self.pending, read_only=self._read_only)
        if not self._account:
            self.log.addFilter(self.masker)
        elif stopper := current_stopper():
            self._account.stoppers[self] = stopper
        threading.Thread(target=contextvars.copy_context().run, args=(self._report_progress,), daemon=True).start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._closed.set()
        self.end_proof([output for output in self._history.being_proven if output in self._pending])
        if not self._account:
            self.log.removeFilter(self.masker)
        else:
            self._account.stoppers.pop(self, None)
            # A tool that was cut short may have written more than it got to report.
            was_cut_short = isinstance(error, GeneratorExit | Stopped)
            for output in self._pending:
                self._account.of(output).failed(output, retry=not was_cut_short)
        self._history.close(not_written=self._failures.keys() - self._maybe_changed)
        if isinstance(error, ToolTimeout):
            self.problem(str(error), error)
            self.unreported = "not finished in time"
        elif error is not None:
            self._raise_masked(error)
            return
        if self._pending or self._failures or self._problems:
            outputs = [*self._failures, *self._pending]
            failure = self._failure(outputs)
            if not self._account:
                raise self.masker.scrub(failure)
            # A step of the kit masks the causes itself, after its retry policy has seen their types.
            self._account.raised(Failure(failure, outputs, self._failure))
            raise failure

    def _compare(self, output: str, columns: Sequence[Column]) -> schemas.Comparison:
        strict = self._account is not None and self._account.of(output).on_schema_change == "fail"
        if not (columns or strict):
            return schemas.Comparison()
        types = {self.masker.mask(name, words=False): self.masker.mask(kind, words=False) for name, kind, *_ in columns}
        change, is_new, _ = found = self._history.compare_columns(output, types, strict=strict)
        if change:
            self.log_of(output).warning(f"{output}: {schemas.warning(change)}")
            self._alert(output, [Alert("schema_changed", output, str(change), change.size)] if is_new else [])
        return found

    def _alert(self, output: str, alerts: Sequence[Alert]) -> None:
        raised = self._account.of(output).alerts if self._account else set()
        self._history.alert([alert for alert in alerts if alert not in raised])
        raised.update(alerts)

    def _summary(self, output: str, columns: Sequence[Column]) -> rs.MetadataValue | None:
        text = summary(*self._history.about(output), columns, self._tests.get(output, ()), self.masker)
        return rs.MetadataValue.md(text) if text else None

    def _failure(self, outputs: Collection[str]) -> ToolError:
        failure = self._error(self._message(outputs))
        failure.__cause__ = self._cause
        return failure

    def _raise_masked(self, error: BaseException) -> None:
        if self._account or not isinstance(error, Exception) or (clean := self.masker.scrub(error)) is error:
            return
        context = clean.__context__
        try:
            raise clean from clean.__cause__
        finally:
            clean.__context__ = context  # `raise` put the unmasked error there

    def _settle(self, output: str, verdict: str) -> None:
        self._pending.pop(output, None)
        self.log_of(output).info(f"{output}: {verdict} ({self._progress()})")

    def _progress(self) -> str:
        return f"{self._total - len(self._pending)} of {self._total} done"

    def _report_progress(self) -> None:
        while not self._closed.wait(PROGRESS_EVERY):
            if pending := self.pending:
                self.log.info(f"{self._progress()}, waiting for {_few(pending)}")

    def _reason(self, output: str) -> str:
        return "; ".join(dict.fromkeys(self._failures.get(output) or [self.unreported]))

    def _message(self, outputs: Collection[str]) -> str:
        by_reason: dict[str, list[str]] = {}
        for output in outputs:
            by_reason.setdefault(self._reason(output), []).append(output)
        groups, problems = list(by_reason.items()), list(dict.fromkeys(filter(None, self._problems)))

        def message(listed: Callable[[list[str]], str], most: int | None) -> str:
            lines = [f"- {listed(names)}: {self._brief(reason)}" for reason, names in groups[:most]]
            if rest := [name for _, names in groups[len(lines) :] for name in names]:
                lines.append(f"- {listed(rest)}: see the step's log")
            return "\n".join([self._brief(self.title), *lines, *map(self._brief, problems[:most])])

        text = message(", ".join, _MOST_REASONS)
        copies = len(self._account.unfinished()) if self._account else 1
        room = max(_ALL_COPIES // max(copies, 1), _SHORTEST_ERROR)
        if len(text) > room or max(len(groups), len(problems)) > _MOST_REASONS:
            self.log.error(message(", ".join, None))
        if len(text) > room:
            text = f"{self._brief(message(_few, _MOST_REASONS), room)}\nThe step's log has the whole list."
        return text

    def _brief(self, text: str, longest: int = _LONGEST_REASON) -> str:
        text = self.masker.mask(text).strip()
        half = longest // 2
        return text if len(text) <= longest else f"{text[:half]} [...] {text[-half:]}"

    def _masked(self, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
        return masked({key: value for key, value in (metadata or {}).items() if value is not None}, self.masker)


def _few(names: list[str]) -> str:
    return ", ".join(names[:_FEW_NAMES]) + (f" and {len(names) - _FEW_NAMES} more" if len(names) > _FEW_NAMES else "")
