"""The attempts of one running step: what it retries, what rivers gets and when, and whether the gate closes."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError
from rivers_integration_kit.steps import handover
from rivers_integration_kit.steps.account import Account
from rivers_integration_kit.steps.history import History
from rivers_integration_kit.steps.metadata import RESULTS, masked, of_edited_code, replaced
from rivers_integration_kit.steps.options import Gate
from rivers_integration_kit.steps.retries import retry_delay

_ENDINGS = (KeyboardInterrupt, SystemExit)
_DIED = "The step's last pod ended before the step had."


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
        self._recorded_earlier: list[str] = []
        self._handover: handover.Handover | None = None
        if host.in_pod() and context.run_id:
            self._take_over()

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
        self._hand_over(attempts=self._failures + 1, error=None)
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
            refusal = account.why_not_retry() if account.unfinished() else "every output had finished"
            self._hand_over(refusal=refusal, error=f"{type(error).__name__}: {self._error}")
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
        for name in self._recorded_earlier:  # rivers fails an output that it gets nothing for
            reason: dict[str, Any] = {"reason": "an earlier pod of this run has recorded it"}
            yield rs.Observation(output_name=name, metadata=reason, data_version=self._history.observed(name))
        if self._held and (note := self._why_lead_fails()):
            if not isinstance(self._held[0], rs.Observation):
                self._history.untrue(self._lead)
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

    def _take_over(self) -> None:
        """Go on from where the earlier pods of this step stopped, if there were any."""
        account = self.account
        earlier, self._recorded_earlier = host.on_run(self._context, handover.read, self._context.output_selection)
        self._handover, self._failures = earlier, earlier.attempts
        account.save = self._hand_over
        account.unrepeatable.update(earlier.unrepeatable)
        if not earlier.attempts:
            return
        for name in self._recorded_earlier:
            account.finish(name)
        # With nothing else left to do, the lead runs again: the body may not have got to its end.
        if earlier.lead and self._lead in account.unfinished() and (earlier.error or len(account.unfinished()) > 1):
            self._passes(handover.unpacked(self._lead, earlier.lead))
        unfinished = account.unfinished()
        account.memory["kit/finished"] = sorted(set(self._context.output_selection) - set(unfinished))
        refusal = earlier.refusal
        if unsafe := account.unrepeatable.intersection(unfinished):
            refusal = refusal or f"another attempt could write the rows of {', '.join(sorted(unsafe))} twice"
        if self._policy and earlier.attempts > self._policy["max_retries"]:
            refusal = refusal or f"the policy allows no more than {earlier.attempts} attempts"
        if refusal:
            self._error, self._delay = ToolError(f"{earlier.error or _DIED}\nNot retrying: {refusal}."), None
        else:
            self._context.log.warning(f"Attempt {earlier.attempts + 1}, in a new pod: {', '.join(unfinished)}")

    def _hand_over(self, **changes: Any) -> None:
        if not self._handover:
            return
        account = self.account
        now = dataclasses.replace(self._handover, unrepeatable=sorted(account.unrepeatable), **changes)
        if not now.error:
            skipped = ", ".join(sorted(account.rechecked - ({self._lead} if self._held else set())))
            now.refusal = f"a retry would skip {skipped}, which a later command had not finished" if skipped else None
        self._handover = now
        stored = dataclasses.replace(now, lead=None) if self._lead in account.rechecked else now
        host.on_run(self._context, handover.write, min(self._context.output_selection), stored)

    def _with_true_versions(self, result: Any) -> Any:
        name = getattr(result, "output_name", None)
        if name in self.account.edited:
            if isinstance(result, rs.Materialization | rs.Output):
                self._history.untrue(name)
            if isinstance(result, rs.Materialization):  # an `Output` must still hand its value on
                return of_edited_code(name, result.metadata or {})
        elif name and isinstance(result, rs.Observation) and not result.data_version and not self._version():
            return replaced(result, data_version=self._history.observed(name))  # without one, rivers erases it
        return result

    def _version(self) -> str | None:
        """The data version that the body has registered."""
        if (version := self._context.drain_data_version()) is not None:
            self._context.register_data_version(version)
        return version

    def _passes(self, result: Any) -> bool:
        """Whether rivers gets this result now. The lead's waits for the end, since yielding it opens the gate."""
        name = getattr(result, "output_name", None)
        if name is None:
            return True
        if not self.account.finish(name):
            return False
        if name == self._lead and (self._gate != "never" or host.in_pod()):
            lead = self._handover and handover.packed(result, self._context.output_metadata or {}, self._version())
            self._held = (result, host.set_aside(self._context))
            self._hand_over(lead=lead)
            return False
        return True

    def _retry_delay(self, error: BaseException) -> float | None:
        if not self._policy or not self.account.unfinished() or isinstance(error, _ENDINGS):
            return None
        if reason := self.account.why_not_retry():
            self._context.log.warning(f"Not retrying: {reason}.")
            return None
        return retry_delay(self._policy, error, self._failures)

    def _why_lead_fails(self) -> str | None:
        has_failed = self._error or self.account.unfinished()
        if self._gate != "never" and (bad := self.account.bad_outputs()):
            reason = f"there is bad data in {', '.join(bad)}"
        elif has_failed and self._gate == "any_failure":
            reason = "the step failed"
        elif has_failed and host.in_step_pod():
            return f"{self._lead} finished, but is reported as failed: in a pod, no other output can fail the run."
        else:
            return None
        return (
            f"The gate keeps downstream steps from running, because {reason}. For that, {self._lead} is reported "
            f"as failed although it finished: rivers looks at no other output (gate={self._gate!r})."
        )
