"""The options that every step takes."""

from typing import TYPE_CHECKING, Literal, TypedDict

import rivers as rs

if TYPE_CHECKING:
    from rivers._core import IOHandler
else:
    IOHandler = object  # a protocol that only rivers' stubs have

Gate = Literal["bad_data", "any_failure", "never"]
OnSchemaChange = Literal["warn", "fail"]


class StepOptions(TypedDict, total=False):
    """For a function that builds many steps: `**options: Unpack[StepOptions]`. All but the first three are rivers'.

    Attributes:
        gate: Which failures keep downstream steps from running: `"bad_data"` (the default), `"any_failure"` or
            `"never"`.
        retry: Runs the step again after an error, with only the unfinished outputs selected.
        on_schema_change: With `"fail"`, a removed or retyped column is bad data until the action `accept_schema` has
            run. The default, `"warn"`, only reports it.
    """

    gate: Gate
    retry: rs.RetryPolicy | None
    on_schema_change: OnSchemaChange
    tags: list[str] | None
    kinds: str | list[str] | None
    group: str | None
    code_version: str | None
    io_handler: IOHandler | str | None
    partitions_def: rs.PartitionsDefinition | str | None
    deps: list[rs.DepDef]
    hooks: list[rs.Hook] | None
    automation_condition: rs.AutomationCondition | None
    compute: rs.Compute | None
    actions: list[rs.AssetAction] | None


class NamedStepOptions(StepOptions, total=False):
    """For a function that builds one step, which can also be given a name."""

    name: str | None
