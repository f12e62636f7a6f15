"""Turns what a tool reports into rivers' results, and what it does not report into an error."""

import contextvars
import json
import logging
import threading
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError, ToolTimeout
from rivers_integration_kit.secrets import Masker
from rivers_integration_kit.step_state import masker_of, state_of

PROGRESS_EVERY = 30.0
_LONGEST_REASON, _MOST_REASONS = 12_000, 50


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
        self, output: str, metadata: Mapping[str, Any] | None = None, *, data_version: str | None = None
    ) -> rs.Materialization:
        """The tool said that it wrote this output. Yield the result.

        Metadata is masked. A value of None is left out, and a list or a dict becomes JSON.
        """
        if self._state:
            self._state.bad_outputs.discard(output)
        self._settle(output, "written")
        return rs.Materialization(output_name=output, metadata=self._masked(metadata), data_version=data_version)

    def untouched(self, output: str, reason: str, metadata: Mapping[str, Any] | None = None) -> rs.Observation:
        """The tool rightly left this output alone. Yield the result: it is a success, but no materialization.

        It is recorded when the step ends, unless another run in the same step has written the output or failed to.
        """
        self._settle(output, f"not written: {reason}")
        result = rs.Observation(output_name=output, metadata=self._masked({"reason": reason, **(metadata or {})}))
        if self._state:
            self._state.untouched[output] = result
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
        threading.Thread(target=contextvars.copy_context().run, args=(self._report_progress,), daemon=True).start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._closed.set()
        if not self._state:
            self.log.removeFilter(self.masker)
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
                more = f" and {len(pending) - 5} more" if len(pending) > 5 else ""
                self.log.info(f"{self._progress()}, waiting for {', '.join(pending[:5])}{more}")

    def _message(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for output, reasons in self._failures.items():
            by_reason.setdefault("; ".join(dict.fromkeys(reasons)), []).append(output)
        if self._pending:
            by_reason.setdefault(self.unreported, []).extend(self._pending)
        groups = list(by_reason.items())
        lines = [f"- {', '.join(names)}: {self._brief(reason)}" for reason, names in groups[:_MOST_REASONS]]
        if rest := [name for _, names in groups[_MOST_REASONS:] for name in names]:
            lines.append(f"- {', '.join(rest)}: see the step's log")
        problems = map(self._brief, list(dict.fromkeys(self._problems))[:_MOST_REASONS])
        return "\n".join([self._brief(self.title), *lines, *problems])

    def _brief(self, text: str) -> str:
        text = self.masker.mask(text).strip()
        half = _LONGEST_REASON // 2
        return text if len(text) <= _LONGEST_REASON else f"{text[:half]} [...] {text[-half:]}"

    def _masked(self, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
        return {key: _masked_value(value, self.masker) for key, value in (metadata or {}).items() if value is not None}


def _masked_value(value: Any, masker: Masker) -> Any:
    kinds = rs.MetadataValue
    if isinstance(value, kinds.Duration):
        return kinds.duration(round(value.value, 3))  # the web UI shows every digit
    if isinstance(value, kinds.Json):
        return kinds.json(json.dumps(masker.mask_all(json.loads(value.value))))
    if isinstance(value, Mapping | list | tuple):
        return kinds.json(json.dumps(masker.mask_all(value), default=lambda other: masker.mask(str(other))))
    if isinstance(value, kinds.List):
        return kinds.list_([_masked_value(item, masker) for item in value.values])
    if isinstance(value, kinds.Sql):
        return kinds.sql(masker.mask(value.query), value.dialect)
    if isinstance(value, kinds.CodeBlock):
        return kinds.code_block(masker.mask(value.code), value.language)
    for kind, make in (
        (kinds.Text, kinds.text),
        (kinds.Url, kinds.url),
        (kinds.Path, kinds.path),
        (kinds.Markdown, kinds.md),
    ):
        if isinstance(value, kind):
            return make(masker.mask(value.value))
    return masker.mask(value) if isinstance(value, str) else value
