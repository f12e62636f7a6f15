"""The tests that every plugin passes."""

import importlib
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import rivers as rs

from rivers_integration_kit.discovery.findings import Finding
from rivers_integration_kit.testing.runs import Outcome, materialize

SECRET = "c0ntract/Pa55@word"


@dataclass(frozen=True)
class Scenario:
    """A small project for the real tool, with two outputs that do not depend on each other.

    Attributes:
        assets: The plugin's `assets(**options)`, which returns a decorator.
        run: Given the context and the resource, runs the tool and returns its results. It is sent to a worker.
        resource: The plugin's resource, if it has one.
        steady: The output that always succeeds.
        fragile: The output that `sabotage` makes fail.
        writes: How many times an output has been written, read from the real target.
        sabotage: Makes `fragile` fail, with the secret in what the tool says.
        repair: Undoes `sabotage`.
        check: Calls the plugin's `check()`. The default calls that of the resource.
        hurried: Like `run`, with a `timeout` too short for the tool. The default sets the resource's.
        counts_rows: False only if this version of the tool does not tell how many rows it wrote.
    """

    assets: Callable[..., Callable[[Callable[..., Any]], rs.MultiAsset]]
    run: Callable[[Any, Any], Iterable[Any]]
    resource: rs.Resource | None
    steady: str
    fragile: str
    writes: Callable[[str], int]
    sabotage: Callable[[], object]
    repair: Callable[[], object]
    check: Callable[[], Iterable[Finding]] | None = None
    hurried: Callable[[Any, Any], Iterable[Any]] | None = None
    counts_rows: bool = True


class PluginContract:
    """Subclass this as `Test<Name>`, set the attributes, and write `make_scenario`.

    Attributes:
        name: The entry point's name.
        module: The plugin's own module.
        heavy_modules: Modules that importing the plugin must not import.
    """

    name: str
    module: str
    heavy_modules: tuple[str, ...] = ()

    def make_scenario(self, folder: Path, secret: str) -> Scenario:
        """Set the project up in the empty `folder`. Give the plugin `secret` in the way that users give theirs."""
        raise NotImplementedError

    @pytest.fixture
    def scenario(self, tmp_path: Path) -> Scenario:
        return self.make_scenario(tmp_path, SECRET)

    def test_rivers_integrations_gives_the_plugin(self) -> None:
        assert importlib.import_module(f"rivers.integrations.{self.name}") is importlib.import_module(self.module)

    def test_importing_the_plugin_does_not_import_its_tool(self) -> None:
        program = f"import sys, rivers.integrations.{self.name}; print(*sys.modules)"
        loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
        assert self.module in loaded
        assert not set(self.heavy_modules) & set(loaded)

    def test_the_step_pickles_and_runs_in_a_worker(self, scenario: Scenario) -> None:
        assert pickle.loads(pickle.dumps(scenario.resource)) == scenario.resource
        outcome = _run(scenario, executor=rs.Executor.parallel(2))
        assert outcome.failed == {}
        assert set(outcome.materialized) == {scenario.steady, scenario.fragile}
        assert (scenario.writes(scenario.steady), scenario.writes(scenario.fragile)) == (1, 1)

    def test_a_subset_writes_only_what_it_selected(self, scenario: Scenario) -> None:
        outcome = _run(scenario, selection=[scenario.fragile])
        assert outcome.failed == {}
        assert set(outcome.materialized) == {scenario.fragile}
        assert (scenario.writes(scenario.steady), scenario.writes(scenario.fragile)) == (0, 1)
        assert ("table/rows_written" in outcome.materialized[scenario.fragile]) == scenario.counts_rows

    def test_check_finds_the_connections_good_and_writes_nothing(self, scenario: Scenario) -> None:
        check = scenario.check or getattr(scenario.resource, "check", None)
        assert check, "give the resource a check(), which returns findings"
        findings = list(check())
        assert findings
        assert [found for found in findings if not (found.ok or found.optional)] == []
        assert "Pa55" not in repr(findings)
        assert (scenario.writes(scenario.steady), scenario.writes(scenario.fragile)) == (0, 0)

    def test_a_timeout_fails_the_step(self, scenario: Scenario) -> None:
        def hurried(context: Any, resource: Any) -> Iterable[Any]:
            return scenario.run(context, resource.model_copy(update={"timeout": 1e-6}))

        outcome = _run(scenario, scenario.hurried or hurried)
        assert not outcome.success
        assert "timeout" in outcome.everything

    def test_a_failure_is_named_and_masked_and_keeps_what_succeeded(self, scenario: Scenario) -> None:
        scenario.sabotage()
        outcome = _run(scenario, options={"gate": "never"})
        assert set(outcome.materialized) == {scenario.steady}
        assert scenario.fragile in outcome.failed[scenario.fragile]
        assert scenario.writes(scenario.steady) == 1
        assert "***" in outcome.everything, "the tool must print the secret, or this proves nothing"
        assert "Pa55" not in outcome.everything + repr(scenario.resource)

    def test_a_retry_runs_only_what_failed(self, scenario: Scenario) -> None:
        scenario.sabotage()
        errors: list[Exception] = []

        def repair_on_failure(context: Any, resource: Any) -> Iterator[Any]:
            try:
                yield from scenario.run(context, resource)
            except Exception as error:
                errors.append(error)
                scenario.repair()
                raise

        outcome = _run(scenario, repair_on_failure, options={"retry": rs.RetryPolicy(max_retries=1)})
        assert outcome.failed == {}
        assert len(errors) == 1
        assert set(outcome.materialized) == {scenario.steady, scenario.fragile}
        assert (scenario.writes(scenario.steady), scenario.writes(scenario.fragile)) == (1, 1)


def _run(
    scenario: Scenario,
    run: Callable[[Any, Any], Iterable[Any]] | None = None,
    options: dict[str, Any] | None = None,
    **run_options: Any,
) -> Outcome:
    chosen = run or scenario.run

    def step(context: Any, tool: Any) -> Iterator[Any]:
        yield from chosen(context, tool)

    asset = scenario.assets(name="step", **(options or {}))(step)
    return materialize([asset], {"tool": scenario.resource or rs.Resource()}, **run_options)
