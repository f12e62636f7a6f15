"""What a command leaves for later ones: in its step's memory, and in the journal for later runs."""

import dataclasses
from collections.abc import Container, Mapping, Set

import rivers_integration_kit as kit
from rivers_dbt.definition.selection import pattern
from rivers_dbt.definition.step import Output
from rivers_dbt.results.events import DbtResult
from rivers_dbt.results.verdicts import Verdicts
from rivers_dbt.run.artifacts import RUN_RESULTS
from rivers_dbt.run.command import Command

_NOTE = "dbt/failed_tests"


@dataclasses.dataclass
class Earlier:
    """What the earlier commands of one step did, those of its earlier attempts too.

    `settled` has the names of the outputs that were materialized or reused.
    """

    outputs: dict[str, Output] = dataclasses.field(default_factory=dict)
    built: set[str] = dataclasses.field(default_factory=set)
    settled: set[str] = dataclasses.field(default_factory=set)
    tests: dict[str, str] = dataclasses.field(default_factory=dict)
    run_results: bytes = b""
    unrecorded: dict[str, DbtResult] = dataclasses.field(default_factory=dict)

    def remember(self, command: Command, verdicts: Verdicts) -> None:
        if not verdicts.results:
            return
        saved = command.target_path / RUN_RESULTS
        self.unrecorded, self.run_results = verdicts.unrecorded, saved.read_bytes() if saved.exists() else b""
        if command.writes:
            self.built |= verdicts.built
        if command.does in ("build", "test"):
            self.tests = {key: test for key, test in self.tests.items() if key not in verdicts.results}
            self.tests |= {key: pattern(fqn) for key, fqn in verdicts.owed_tests().items()}


class FailedTests:
    """Why each output holds bad data, so that passing some other test does not open its gate.

    The note is a list of unique ids. A model's own id stands for a fault that no test clears, such as a missing batch.
    """

    def __init__(self, context: kit.Context) -> None:
        self._context = context

    def note(self, spoilers: Mapping[str, Set[str]], *, rebuilt: Container[str]) -> None:
        """What failed before an output was rebuilt no longer counts."""
        for name, unique_ids in spoilers.items():
            journal = kit.Journal(self._context)
            earlier = [] if name in rebuilt else journal.read(name, _NOTE) or []
            journal.write(name, _NOTE, sorted({*earlier, *unique_ids}))

    def are_among(self, name: str, passed: Set[str]) -> bool:
        failed = kit.Journal(self._context).read(name, _NOTE)
        return bool(failed) and passed >= set(failed)
