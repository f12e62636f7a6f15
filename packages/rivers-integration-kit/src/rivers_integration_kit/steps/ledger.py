"""Turns what a tool reports into rivers' results, and what it does not report into an error."""

import contextvars
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, Self

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError, ToolTimeout
from rivers_integration_kit.process.iteration import Stopped, current_stopper
from rivers_integration_kit.steps.metadata import masked
from rivers_integration_kit.steps.state import masker_of, state_of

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
    ) -> None:
        self.title = title
        self.masker = masker_of(context)
        self.log = context.log if context else log or logging.getLogger(__name__)
        self.unreported = "the tool did not report it as written"
        self._state, self._error = state_of(context), error
        self._pending = dict.fromkeys(outputs)
        self._total = len(self._pending)
        self._failures: dict[str, list[str]] = {}
        self._problems: list[str] = []
        self._cause: BaseException | None = None
        self._closed = threading.Event()
        if self._state:
            for output in self._pending:
                self._state.untouched.pop(output, None)

    @property
    def pending(self) -> list[str]:
        """The outputs that have no verdict yet."""
        return list(self._pending)

    def written(
        self,
        output: str,
        metadata: Mapping[str, Any] | None = None,
        *,
        rows_written: int | None = None,
        data_version: str | None = None,
    ) -> rs.Materialization:
        """The tool said that it wrote this output. Yield the result.

        Metadata is masked. A value of None is left out, and a list or a dict becomes JSON. `rows_written` is
        recorded as `table/rows_written`: give it whenever the tool tells.
        """
        if self._state:
            self._state.bad_outputs.discard(output)
            self._state.failed.discard(output)
            self._state.written.add(output)
        self._settle(output, "written")
        metadata = {**(metadata or {}), "table/rows_written": rows_written}
        return rs.Materialization(output_name=output, metadata=self._masked(metadata), data_version=data_version)

    def untouched(self, output: str, reason: str, metadata: Mapping[str, Any] | None = None) -> rs.Observation:
        """The tool rightly left this output alone. Yield the result: it is a success, but no materialization.

        It is recorded when the step ends, unless another run in the same step has written the output or failed to.
        """
        self._settle(output, f"not written: {reason}")
        result = rs.Observation(output_name=output, metadata=self._masked({"reason": reason, **(metadata or {})}))
        if self._state:
            self._state.leave_alone(output, result)
        return result

    def failed(self, output: str, reason: str, *, bad_data: bool = False, retry: bool = True) -> None:
        """This output failed. It can be said more than once, and of an output of an earlier run in the same step.

        Args:
            output: The output's name.
            reason: The tool's own words.
            bad_data: The target now holds data known to be bad, which closes the gate.
            retry: False when running the output again could write its rows twice. The step is then not retried.
        """
        self._failures.setdefault(output, []).append(reason)
        if self._state:
            self._state.untouched.pop(output, None)
            self._state.failed.add(output)
            if bad_data:
                self._state.bad_outputs.add(output)
            if not retry:
                self._state.unsafe_to_repeat.add(output)
        if output in self._pending:
            self._settle(output, "failed")

    def problem(self, reason: str, cause: BaseException | None = None) -> None:
        """The run failed in a way that belongs to no one output."""
        self._problems.append(reason)
        self._cause = cause or self._cause

    def __enter__(self) -> Self:
        if not self._state:
            self.log.addFilter(self.masker)
        elif stopper := current_stopper():
            self._state.stoppers[self] = stopper
        threading.Thread(target=contextvars.copy_context().run, args=(self._report_progress,), daemon=True).start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._closed.set()
        if not self._state:
            self.log.removeFilter(self.masker)
        else:
            self._state.stoppers.pop(self, None)
            self._state.failed.update(self._pending)
            if isinstance(error, GeneratorExit | Stopped):  # the tool may have written more than it got to report
                self._state.unsafe_to_repeat.update(self._pending)
        if isinstance(error, ToolTimeout):
            self.problem(str(error), error)
            self.unreported = "not finished in time"
        elif error is not None:
            self._raise_masked(error)
            return
        if self._pending or self._failures or self._problems:
            failure = self._error(self._message())
            failure.__cause__ = self._cause
            if not self._state:
                raise self.masker.scrub(failure)
            # A step of the kit masks the causes itself, after its retry policy has seen their types.
            self._state.tool_failure = failure
            raise failure

    def _raise_masked(self, error: BaseException) -> None:
        if self._state or not isinstance(error, Exception) or (clean := self.masker.scrub(error)) is error:
            return
        context = clean.__context__
        try:
            raise clean from clean.__cause__
        finally:
            clean.__context__ = context  # `raise` put the unmasked error there

    def _settle(self, output: str, verdict: str) -> None:
        self._pending.pop(output, None)
        self.log.info(f"{output}: {verdict} ({self._progress()})")

    def _progress(self) -> str:
        return f"{self._total - len(self._pending)} of {self._total} done"

    def _report_progress(self) -> None:
        while not self._closed.wait(PROGRESS_EVERY):
            if pending := self.pending:
                self.log.info(f"{self._progress()}, waiting for {_few(pending)}")

    def _message(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for output, reasons in self._failures.items():
            by_reason.setdefault("; ".join(dict.fromkeys(reasons)), []).append(output)
        if self._pending:
            by_reason.setdefault(self.unreported, []).extend(self._pending)
        groups, problems = list(by_reason.items()), list(dict.fromkeys(filter(None, self._problems)))

        def message(listed: Callable[[list[str]], str], most: int | None) -> str:
            lines = [f"- {listed(names)}: {self._brief(reason)}" for reason, names in groups[:most]]
            if rest := [name for _, names in groups[len(lines) :] for name in names]:
                lines.append(f"- {listed(rest)}: see the step's log")
            return "\n".join([self._brief(self.title), *lines, *map(self._brief, problems[:most])])

        text = message(", ".join, _MOST_REASONS)
        copies = len(self._state.unfinished()) if self._state else 1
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
