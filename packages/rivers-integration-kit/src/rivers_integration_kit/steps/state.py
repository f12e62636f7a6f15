"""The attempts of one running step: what it retries, what rivers gets and when, and whether the gate closes."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError
from rivers_integration_kit.steps.account import Account
from rivers_integration_kit.steps.history import History
from rivers_integration_kit.steps.metadata import RESULTS, masked, of_edited_code, replaced
from rivers_integration_kit.steps.options import Gate
from rivers_integration_kit.steps.retries import retry_delay

_ENDINGS = (KeyboardInterrupt, SystemExit)


class StepState:
    """Making one checks the gate. `code_versions` are those of the definitions that this process has loaded."""

    def __init__(
        self,
        context: host.Context,
        gate: Gate,
        policy: dict[str, Any] | None,
        memory: Mapping[str, Any],
        code_versions: Mapping[str, str | None],
    ) -> None:
        self.account = Account(context.output_selection, context.log, gate, memory)
        self.account.masker.add_from(context.config)
        self._context, self._gate, self._policy = context, gate, policy
        self._history = History(context, keeps_marks=gate != "never")
        selected = {name: code_versions[name] for name in context.output_selection}
        self.account.edited |= self._history.start_step(selected)
        self._lead = host.lead_output(context)
        self._held: tuple[Any, Callable[[], None]] | None = None
        self._failures = 0
        self._error: BaseException | None = None
        self._delay: float | None = 0.0

    def delays(self) -> Iterator[float]:
        """For each attempt, the seconds to wait before it."""
        while self._delay is not None:
            yield self._delay

    @contextlib.contextmanager
    def attempt(self) -> Iterator[host.Context]:
        """Give the body its context, and keep its error for `conclude`."""
        account, log = self.account, self._context.log
        account.begin_attempt()
        self._error = self._delay = None
        log.addFilter(masker := account.masker)
        try:
            yield host.standing_in(
                self._context, output_selection=account.unfinished(), kit_account=account, kit_failures=self._failures
            )
        except (Exception, *_ENDINGS) as error:
            traceback.clear_frames(error.__traceback__)  # closes any run that a variable of the body still holds
            self._failures += 1
            account.end_attempt(error)
            self._delay = self._retry_delay(error)
            self._error = account.masker.scrub(error)
            if self._delay is not None:
                log.warning(f"Attempt {self._failures} failed: {self._error}")
                log.warning(f"Retrying in {self._delay:.1f} s: {', '.join(account.unfinished())}")
        finally:
            log.removeFilter(masker)

    def admit(self, result: Any) -> Iterator[Any]:
        """What rivers gets now for a result of the body."""
        if self.account.holds(result):
            return
        if isinstance(result, RESULTS) and result.metadata:
            result = replaced(result, metadata=masked(result.metadata, self.account.masker))
        if registered := self._context.output_metadata:
            self._context.add_output_metadata(masked(registered, self.account.masker))
        result = self._with_true_versions(result)
        if self._passes(result):
            yield result

    def conclude(self) -> Iterator[Any]:
        """Yield the lead unless the gate is closed, then raise the last attempt's error."""
        error = self._error
        yield from filter(self._passes, self.account.release_observations())
        if self._held and (reason := self._why_closed()):
            if not isinstance(self._held[0], rs.Observation):
                self._history.untrue(self._lead)
            note = (
                f"The gate keeps downstream steps from running, because {reason}. For that, {self._lead} is reported "
                f"as failed although it finished: rivers looks at no other output (gate={self._gate!r})."
            )
            if isinstance(error, ToolError):
                error.args = (f"{error}\n{note}",)
            elif not isinstance(error, _ENDINGS):
                raise ToolError(f"{type(error).__name__}: {error}\n{note}" if error else note) from error
        elif self._held:
            result, restore = self._held
            restore()
            yield result
        if error:
            raise error

    def _with_true_versions(self, result: Any) -> Any:
        name = getattr(result, "output_name", None)
        if name in self.account.edited:
            if isinstance(result, rs.Materialization | rs.Output):
                self._history.untrue(name)
            if isinstance(result, rs.Materialization):  # an `Output` must still hand its value on
                return of_edited_code(name, result.metadata or {})
        elif name and isinstance(result, rs.Observation) and not result.data_version and not self._has_version():
            return replaced(result, data_version=self._history.observed(name))  # without one, rivers erases it
        return result

    def _has_version(self) -> bool:
        if (version := self._context.drain_data_version()) is not None:
            self._context.register_data_version(version)
        return version is not None

    def _passes(self, result: Any) -> bool:
        """Whether rivers gets this result now. The lead's waits for the end, since yielding it opens the gate."""
        name = getattr(result, "output_name", None)
        if name is None:
            return True
        if not self.account.finish(name):
            return False
        if name == self._lead and self._gate != "never":
            self._held = (result, host.set_aside(self._context))
            return False
        return True

    def _retry_delay(self, error: BaseException) -> float | None:
        if not self._policy or not self.account.unfinished() or isinstance(error, _ENDINGS):
            return None
        if reason := self.account.why_not_retry():
            self._context.log.warning(f"Not retrying: {reason}.")
            return None
        return retry_delay(self._policy, error, self._failures)

    def _why_closed(self) -> str | None:
        if bad := self.account.bad_outputs():
            return f"there is bad data in {', '.join(bad)}"
        if self._gate == "any_failure" and (self._error or self.account.unfinished()):
            return "the step failed"
        return None
