"""What one running step knows of its outputs. Ledgers report to it, and the step asks it what follows."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError, causes
from rivers_integration_kit.process.iteration import Stopper
from rivers_integration_kit.secrets.masker import Masker
from rivers_integration_kit.steps.options import Gate


class Failure(NamedTuple):
    """What a ledger raised, the outputs that it names, and a way to word it for only some of them."""

    error: ToolError
    outputs: Collection[str]
    only: Callable[[Collection[str]], ToolError]


def account_of(context: host.Context | None) -> "Account | None":
    return getattr(context, "kit_account", None)


def memory_of(context: host.Context | None, output: str | None = None) -> dict[str, Any] | None:
    """A dict for a plugin's own notes, which lasts through the step's retries. None outside a step of the kit.

    In a shared run each step has its own, so name the `output`.
    """
    account = account_of(context)
    return (account.of(output) if output else account).memory if account else None


class Account:
    """The one owner of this state.

    Attributes:
        stoppers: Of the async runs that are under way.
        edited: The outputs that are written by other code than rivers would record.
        unrepeatable: Those that a tool may have written, and that must not run again if the pod dies now.
        rechecked: Those that had finished, and on which a later command has yet to give its verdict.
        save: Called when a pod that follows this one would need to know of a change.
    """

    def __init__(self, outputs: Iterable[str], log: logging.Logger, gate: Gate, memory: Mapping[str, Any]) -> None:
        self.log, self.gate, self.memory = log, gate, dict(memory)
        self.masker = Masker()
        self.stoppers: dict[object, Stopper] = {}
        self._failure: Failure | None = None
        self.edited: set[str] = set()
        self.on_schema_change = "warn"
        self.alerts: set[object] = set()  # so that a retry raises none twice
        self.unrepeatable: set[str] = set()
        self.rechecked: set[str] = set()
        self.save: Callable[[], None] = lambda: None
        self._outputs = list(outputs)
        self._written: set[str] = set()
        self._failed: set[str] = set()  # in this attempt
        self._bad: set[str] = set()
        self._unsafe_to_repeat: set[str] = set()
        self._finished: set[str] = set()
        self._finished_earlier: set[str] = set()
        # Held to the end, because a later command of the same body may still write these outputs.
        self._untouched: dict[str, Any] = {}
        self._observations: dict[int, Any] = {}

    def of(self, output: str) -> "Account":
        """The account of the step that has this output. It differs in a shared run."""
        return self

    def opened(self, output: str) -> None:
        self._untouched.pop(output, None)

    def starting(self, outputs: Collection[str], *, read_only: bool) -> None:
        """A tool is about to run. Until its plugin says otherwise, it may append."""
        self.rechecked |= self._finished.intersection(outputs)
        self.unrepeatable.update(() if read_only else outputs)
        self.save()

    def repeatable(self, outputs: Collection[str]) -> None:
        self.unrepeatable.difference_update(outputs)
        self.save()

    def written(self, output: str, *, edited: bool) -> None:
        self.rechecked.discard(output)
        if edited:
            self.edited.add(output)
        self._bad.discard(output)
        self._failed.discard(output)
        self._written.add(output)

    def left_alone(self, output: str, observation: Any) -> None:
        self.rechecked.discard(output)
        self._observations[id(observation)] = observation
        if output not in self._failed:
            self._untouched[output] = observation

    def failed(self, output: str, *, bad_data: bool = False, retry: bool = True) -> None:
        self._untouched.pop(output, None)
        self._failed.add(output)
        if bad_data:
            self._bad.add(output)
        if not retry:
            self._unsafe_to_repeat.add(output)
            self.unrepeatable.add(output)

    def raised(self, failure: Failure) -> None:
        self._failure = failure

    def begin_attempt(self) -> None:
        self._finished_earlier = set(self._finished)
        self._untouched.clear()
        self._failed.clear()

    def end_attempt(self, error: BaseException) -> None:
        # The verdicts now say what is safe. A finished output stays, since its record can still get lost.
        self.unrepeatable &= self._finished
        self.rechecked.clear()
        if not (self._failure and self._failure.error in causes(error)):
            self._untouched.clear()  # the body broke off, perhaps before the command that writes them

    def holds(self, result: Any) -> bool:
        return id(result) in self._observations

    def release_observations(self) -> list[Any]:
        held, self._untouched = self._untouched, {}
        return [result for name, result in held.items() if name not in self._finished]

    def finish(self, output: str) -> bool:
        """False if an earlier attempt has already given this output's result."""
        self._finished.add(output)
        return output not in self._finished_earlier

    def unfinished(self) -> list[str]:
        return [name for name in self._outputs if name not in self._finished]

    def bad_outputs(self) -> list[str]:
        return sorted(self._bad)

    def why_not_retry(self) -> str | None:
        # What was written, but which the body did not yield, is unfinished and would run again.
        if unsafe := self._unsafe_to_repeat | (self._written - self._finished):
            return f"another attempt could write the rows of {', '.join(sorted(unsafe))} twice"
        if recorded := self._failed & self._finished:
            return f"a retry would skip {', '.join(sorted(recorded))}, which finished and then failed"
        return None
