"""The actions that each step offers, and what they make of its commands."""

import dataclasses
from collections.abc import Container, Iterable

import rivers_integration_kit as kit
from rivers_dbt.definition.step import Definition
from rivers_dbt.plan.args import Args
from rivers_dbt.plan.plan import WRITES

FULL_REFRESH = kit.Action("full_refresh", "Build the table again from nothing, and run its tests.")
TEST = kit.Action("test", "Run the table's tests, and build nothing.", effect="keeps")

_REFRESHING = ("build", "run", "seed")
_SELECTION = ("--select", "-s", "--models", "--model", "-m", "--selector")
_ONLY_FOR_WRITING = (
    *("--full-refresh", "-f", "--empty", "--no-empty", "--sample", "--show", "--event-time-start", "--event-time-end"),
    *("--resource-type", "--resource-types", "--exclude-resource-type", "--exclude-resource-types"),
    *("--export-saved-queries", "--no-export-saved-queries"),
)


def offers(definition: Definition, partitioned: Container[str], command: str, name: str) -> list[kit.Action]:
    """The actions for an output whose step runs `command`."""
    output = definition.outputs[name]
    refreshes = command in _REFRESHING and output.kind in WRITES[command] and output.can_refresh
    # In one partition, a full refresh would leave the table with that partition's rows alone.
    return [
        *([FULL_REFRESH] if refreshes and name not in partitioned else []),
        *([TEST] if _has_tests(command) else []),
    ]


def in_action(args: Args, action: str | None) -> Args | None:
    """The command that runs in the place of one of the body's. None if the action has no use for it."""
    if action not in (FULL_REFRESH.name, TEST.name):
        return args
    if args.command == "retry" or not _has_tests(args.command):
        return args if action == FULL_REFRESH.name else None
    args = args.without_values(*_SELECTION)  # the action's own output takes its place
    if action == FULL_REFRESH.name:
        return args.without("--full-refresh", "-f").plus("--full-refresh") if args.command in _REFRESHING else args
    return args.without_values(*_ONLY_FOR_WRITING).with_command("test")


def with_all_tests(definition: Definition, names: Iterable[str]) -> Definition:
    """A run of some outputs leaves out the tests that also read other tables. Those too can have closed the gate."""
    outputs = {name: definition.outputs[name] for name in names}
    tested = {name: output._replace(guards={**output.guards, **output.checks}) for name, output in outputs.items()}
    return dataclasses.replace(definition, outputs={**definition.outputs, **tested})


def _has_tests(command: str) -> bool:
    return command in (*WRITES, "test")
