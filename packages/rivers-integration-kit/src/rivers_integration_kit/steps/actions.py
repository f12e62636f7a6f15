"""What rivers' UI and `run_action` offer beside materializing. An action runs the step's body for one output."""

import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any, Literal, NamedTuple, cast, get_args

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError
from rivers_integration_kit.steps.signatures import declare

Effect = Literal["loads", "keeps", "clears"]

_OUTCOMES = {"loads": rs.Outcome.MayMaterialize, "keeps": rs.Outcome.Unchanged, "clears": rs.Outcome.Unmaterialize}


class Action(NamedTuple):
    """Something else that a step's tool can do to an output. The body asks `action_of(context)` which one is wanted.

    Attributes:
        name: What the UI shows, and `run_action` takes.
        description: One sentence for the UI.
        effect: `"loads"` may write the table, and is gated like any run. `"keeps"` leaves its rows as they are.
            `"clears"` empties it, and the asset turns missing.
    """

    name: str
    description: str
    effect: Effect = "loads"


Offers = Sequence[Action] | Callable[[str], Sequence[Action]]


def action_of(context: host.Context | None) -> str | None:
    """The name of the action that is running. None when the step materializes."""
    action = running_action(context)
    return action.name if action else None


def running_action(context: host.Context | None) -> Action | None:
    return getattr(context, "kit_action", None)


def offered(offers: Offers, outputs: Sequence[str], step: Callable[..., Any]) -> list[rs.AssetAction]:
    """`step` is a generator function, sync or async, whose first parameter is the context."""
    fitting: dict[Action, set[str]] = {}
    for output in outputs:
        for action in offers(output) if callable(offers) else offers:
            fitting.setdefault(action, set()).add(output)
    return [_for_rivers(action, names, step) for action, names in fitting.items()]


def _for_rivers(action: Action, outputs: Container[str], step: Callable[..., Any]) -> rs.AssetAction:
    def run(action_context: Any, *resources: Any) -> rs.ActionResult | None:
        context = _step_context(action_context, action, outputs)
        return _result(action, context, list(step(context, *resources)))

    async def async_run(action_context: Any, *resources: Any) -> rs.ActionResult | None:
        context = _step_context(action_context, action, outputs)
        return _result(action, context, [result async for result in step(context, *resources)])

    function = async_run if inspect.isasyncgenfunction(step) else run
    first, *resources = inspect.signature(step).parameters.values()
    config, context_type = get_args(first.annotation), cast(Any, rs.ActionContext)
    declare(function, [first.replace(annotation=context_type[config[0]] if config else context_type), *resources])
    # A table that is built again must be there before its readers are. The other effects have no reason to wait.
    order = rs.ActionOrdering.UpstreamFirst if action.effect == "loads" else rs.ActionOrdering.Unordered
    declared = rs.AssetAction(action.name, _OUTCOMES[action.effect], ordering=order, description=action.description)
    return declared(function)


def _step_context(context: Any, action: Action, outputs: Container[str]) -> host.Context:
    if context.asset_name not in outputs:  # rivers shows a step's actions on each of its outputs
        raise ToolError(f"{action.name} does not apply to {context.asset_name}.")
    plain: host.Context = rs.AssetExecutionContext(
        context.asset_name,
        asset_metadata=context.asset_metadata,
        partition=context.partition,
        is_multi_asset=True,
        output_selection=[context.asset_name],
        config=context.config,
        run_id=context.run_id,
    )
    return host.standing_in(
        plain, log=context.log, mark_partition_failed=context.mark_partition_failed, kit_action=action
    )


def _result(action: Action, context: host.Context, results: Sequence[Any]) -> rs.ActionResult | None:
    [output] = context.output_selection
    if not (own := [result for result in results if getattr(result, "output_name", None) in (output, None)]):
        raise ToolError(f"{action.name} did nothing to {output}: the step's body gave no result for it.")
    result = own[-1]
    if getattr(result, "value", None) is not None:
        raise ToolError(f"{action.name} ran, but an action cannot store the value of {output}. Materialize it.")
    if action.effect == "clears":
        return None
    metadata = {**(context.output_metadata or {}), **(result.metadata or {})}
    if action.effect == "keeps" or isinstance(result, rs.Observation):
        return rs.ActionResult.unchanged(metadata)
    return rs.ActionResult.materialized(metadata, context.drain_data_version() or result.data_version)
