"""What one running step has finished, what it retries, and whether the gate closes."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError, causes
from rivers_integration_kit.process.iteration import Stopper
from rivers_integration_kit.secrets.masker import Masker
from rivers_integration_kit.steps.metadata import RESULTS, masked, replaced
from rivers_integration_kit.steps.options import Gate
from rivers_integration_kit.steps.retries import retry_delay

_ENDINGS = (KeyboardInterrupt, SystemExit)

# A context takes no attributes and no weak references.
_by_context: dict[int, "StepState"] = {}


def state_of(context: host.Context | None) -> "StepState | None":
    return _by_context.get(id(context))


def masker_of(context: host.Context | None) -> Masker:
    """The masker that filters this step's log and errors. Outside a step of the kit, a new one."""
    state = state_of(context)
    return state.masker if state else Masker()


def memory_of(context: host.Context | None) -> dict[str, Any] | None:
    """A dict for a plugin's own notes, which lasts through the step's retries. None outside a step of the kit."""
    state = state_of(context)
    return state.memory if state else None


class StepState:
    def __init__(
        self, context: host.Context, gate: Gate, policy: dict[str, Any] | None, memory: Mapping[str, Any]
    ) -> None:
        self.masker = Masker()
        self.masker.add_from(context.config)
        self.memory = dict(memory)
        # Held to the end, because a later command of the same body may still write these outputs.
        self.untouched: dict[str, Any] = {}
        self.tool_failure: BaseException | None = None
        self.written: set[str] = set()
        self.failed: set[str] = set()  # in this attempt
        self.bad_outputs: set[str] = set()
        self.stoppers: dict[object, Stopper] = {}  # of the async runs that are under way
        self.unsafe_to_repeat: set[str] = set()
        self._context, self._gate, self._policy = context, gate, policy
        self._observations: dict[int, Any] = {}
        self._finished: set[str] = set()
        self._finished_earlier: set[str] = set()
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
        context = host.narrowed(self._context, self.unfinished()) if self._failures else self._context
        self._finished_earlier = set(self._finished)
        self._error = self._delay = None
        self.untouched.clear()
        self.failed.clear()
        _by_context[id(context)] = self
        context.log.addFilter(self.masker)
        try:
            yield context
        except (Exception, *_ENDINGS) as error:
            traceback.clear_frames(error.__traceback__)  # closes any run that a variable of the body still holds
            self._failures += 1
            if not any(cause is self.tool_failure for cause in causes(error)):
                self.untouched.clear()  # the body broke off, perhaps before the command that writes them
            self._delay = self._retry_delay(error)
            self._error = self.masker.scrub(error)
            if self._delay is not None:
                outputs = ", ".join(self.unfinished())
                context.log.warning(f"Attempt {self._failures} failed: {self._error}")
                context.log.warning(f"Retrying in {self._delay:.1f} s: {outputs}")
        finally:
            context.log.removeFilter(self.masker)
            del _by_context[id(context)]

    def leave_alone(self, output: str, observation: Any) -> None:
        """Keep an observation for `conclude`, unless an earlier command of this attempt failed the output."""
        self._observations[id(observation)] = observation
        if output not in self.failed:
            self.untouched[output] = observation

    def admit(self, result: Any) -> Iterator[Any]:
        """What rivers gets now for a result of the body."""
        if id(result) in self._observations:
            return
        if isinstance(result, RESULTS) and result.metadata:
            result = replaced(result, metadata=masked(result.metadata, self.masker))
        if registered := self._context.output_metadata:
            self._context.add_output_metadata(masked(registered, self.masker))
        if self._passes(result):
            yield result

    def _passes(self, result: Any) -> bool:
        """Whether rivers gets this result now. The lead's waits for the end, since yielding it opens the gate."""
        name = getattr(result, "output_name", None)
        if name is None:
            return True
        if name in self._finished_earlier:
            return False
        self._finished.add(name)
        if name == self._lead and self._gate != "never":
            self._held = (result, host.set_aside(self._context))
            return False
        return True

    def conclude(self) -> Iterator[Any]:
        """Yield the lead unless the gate is closed, then raise the last attempt's error."""
        error = self._error
        observations = [result for name, result in self.untouched.items() if name not in self._finished]
        self.untouched.clear()
        yield from filter(self._passes, observations)
        if self._held and (reason := self._why_closed()):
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

    def unfinished(self) -> list[str]:
        return [name for name in self._context.output_selection if name not in self._finished]

    def _retry_delay(self, error: BaseException) -> float | None:
        if not self._policy or not self.unfinished() or isinstance(error, _ENDINGS):
            return None
        # What was written, but which the body did not yield, is unfinished and would run again.
        if unsafe := self.unsafe_to_repeat | (self.written - self._finished):
            names = ", ".join(sorted(unsafe))
            self._context.log.warning(f"Not retrying: another attempt could write the rows of {names} twice.")
            return None
        if recorded := self.failed & self._finished:
            names = ", ".join(sorted(recorded))
            self._context.log.warning(f"Not retrying: a retry would skip {names}, which finished and then failed.")
            return None
        return retry_delay(self._policy, error, self._failures)

    def _why_closed(self) -> str | None:
        if self.bad_outputs:
            return f"there is bad data in {', '.join(sorted(self.bad_outputs))}"
        if self._gate == "any_failure" and (self._error or self.unfinished()):
            return "the step failed"
        return None
