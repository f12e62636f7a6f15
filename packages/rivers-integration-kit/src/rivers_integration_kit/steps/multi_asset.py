"""Builds multi-assets that retry, gate and mask."""

import contextlib
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack, get_args

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import ToolError
from rivers_integration_kit.steps import tracebacks
from rivers_integration_kit.steps.actions import Offers, offered
from rivers_integration_kit.steps.metadata import RESULTS, replaced
from rivers_integration_kit.steps.options import Gate, NamedStepOptions, OnSchemaChange, StepOptions
from rivers_integration_kit.steps.ordering import watch
from rivers_integration_kit.steps.resources import actions_of_resources
from rivers_integration_kit.steps.retries import for_dead_pods
from rivers_integration_kit.steps.schemas import ACCEPT_SCHEMA
from rivers_integration_kit.steps.signatures import declare, positional
from rivers_integration_kit.steps.state import StepState

Body = Callable[..., Any]


def multi_asset(
    body: Body,
    outputs: Sequence[rs.AssetDef],
    *,
    bind: Callable[[Any], Any] | None = None,
    memory: Mapping[str, Any] | None = None,
    how_to_split: str = "Split the step in two.",
    offers: Offers = (),
    **options: Unpack[NamedStepOptions],
) -> rs.MultiAsset:
    """Build one step with these outputs.

    Args:
        body: Yields one result per output, sync or async. It may also return them, as an iterable or a dict.
        outputs: The step's outputs.
        bind: Replaces each of the body's arguments but the context, for example with a resource that knows the outputs.
        memory: What `memory_of(context)` holds when the step starts.
        how_to_split: Ends the error that a repository raises when another asset comes between two of the outputs.
        offers: The actions that the body can run, or a function that gives them for an output's name.
        options: `gate`, `retry`, `on_schema_change`, and the arguments of `rivers.Asset.from_multi`.
    """
    rivers_options: dict[str, Any] = dict(options)
    gate, retry = _choice(rivers_options, "gate", Gate), rivers_options.pop("retry", None)
    on_schema_change = _choice(rivers_options, "on_schema_change", OnSchemaChange)
    if retry is not None and not isinstance(retry, rs.RetryPolicy):
        raise ValueError(f"retry={retry!r}: a step cannot look a policy up by name. Pass the rs.RetryPolicy itself.")
    policy = host.policy_fields(retry) if retry else None
    rivers_options["retry"] = for_dead_pods(policy)
    versions = {output.name or "": output.code_version or options.get("code_version") for output in outputs}
    host.watch_repositories()

    def new_state(context: host.Context) -> StepState:
        host.refuse_merged_step(context, versions.keys())
        state = StepState(context, gate, policy, memory or {}, versions)
        state.account.on_schema_change = on_schema_change
        return state

    wrapper = _wrap(body, new_state, bind)
    actions: dict[str, rs.AssetAction] = {}
    for action in (
        *(options.get("actions") or ()),
        *offered(offers, list(versions), wrapper),
        *actions_of_resources(body),
    ):
        actions.setdefault(action.name, action)  # so the user's own wins
    own = [host.MARK_MISSING, *([ACCEPT_SCHEMA] if on_schema_change == "fail" else [])]
    rivers_options["actions"] = [*actions.values(), *own]
    return watch(rs.Asset.from_multi(wrapper, output_defs=list(outputs), **rivers_options), outputs, how_to_split)


def _choice(options: dict[str, Any], name: str, literal: Any) -> Any:
    """Take the option out. Its default is the first of its values."""
    values = get_args(literal)
    if (value := options.pop(name, values[0])) not in values:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, values))}, not {value!r}.")
    return value


def asset_per_output(
    outputs: Iterable[rs.AssetDef],
    run_for: Callable[[str], Body],
    *,
    resource_key: str,
    offers: Offers = (),
    **options: Unpack[StepOptions],
) -> list[rs.MultiAsset]:
    """Build one step for each output, so that a failure skips exactly that output's dependents.

    Args:
        outputs: The outputs. Each step takes the name of its own.
        run_for: Given an output's name, returns the function `(context, resource)` that gives its results. That
            function is pickled for every step, so it should hold no more than this output needs.
        resource_key: The name of the resource in the repository.
        offers: As for `multi_asset`.
        options: Go to `multi_asset`.
    """
    if "name" in options:
        raise ValueError("Each step is named after its output, so name= has no meaning here. Use an asset_def_fn.")

    def step(output: rs.AssetDef) -> rs.MultiAsset:
        run = run_for(output.name or "")
        body = taking(lambda context, resource: run(context, resource), resource_key)
        return multi_asset(body, [output], name=output.name, offers=offers, **options)

    return [step(output) for output in outputs]


def taking(body: Body, *names: str, context: type = rs.AssetExecutionContext) -> Body:
    """Make rivers call `body` with a context, and then the resources or inputs of these names. Changes it in place."""
    declare(body, [positional("context", context), *map(positional, names)])
    return body


def _wrap(body: Body, new_state: Callable[[host.Context], StepState], bind: Callable[[Any], Any] | None) -> Body:
    parameters = host.injected_parameters(body)
    takes_context = bool(parameters) and host.is_context(parameters[0])
    keywords = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]

    def call(state: StepState, context: host.Context, arguments: Sequence[Any]) -> Any:
        state.account.masker.add_from([argument for argument in arguments if isinstance(argument, rs.Resource)])
        values = [*([context] if takes_context else []), *(map(bind, arguments) if bind else arguments)]
        split = len(values) - len(keywords)
        return body(*values[:split], **dict(zip(keywords, values[split:], strict=True)))

    def step(context: host.Context, *arguments: Any) -> Iterator[Any]:
        state = new_state(context)
        for delay in state.delays():
            with state.attempt() as attempt:
                time.sleep(delay)
                with contextlib.closing(_results(call(state, attempt, arguments))) as results:
                    for result in results:
                        yield from state.admit(result)
        try:
            yield from state.conclude()
        except ToolError as error:
            tracebacks.trim(error)
            raise

    async def async_step(context: host.Context, *arguments: Any) -> AsyncIterator[Any]:
        import asyncio

        state = new_state(context)
        for delay in state.delays():
            with state.attempt() as attempt:
                await asyncio.sleep(delay)
                try:
                    async with contextlib.aclosing(_async_results(call(state, attempt, arguments))) as results:
                        async for result in results:
                            for admitted in state.admit(result):
                                yield admitted
                finally:
                    # Python closes an `async for` that was left early only some time later.
                    stopping = [asyncio.wrap_future(stop()) for stop in list(state.account.stoppers.values())]
                    await asyncio.shield(asyncio.gather(*stopping, return_exceptions=True))
        try:
            for result in state.conclude():
                yield result
        except ToolError as error:
            tracebacks.trim(error)
            raise

    is_async = inspect.isasyncgenfunction(body) or inspect.iscoroutinefunction(body)
    # With the body's name, rivers' workers import the step instead of pickling the body and its globals.
    wrapper: Body = functools.wraps(body)(async_step if is_async else step)
    declared = [positional(parameter.name, parameter.annotation) for parameter in parameters]
    declare(wrapper, declared if takes_context else [positional("context"), *declared])
    return wrapper


def _results(returned: Any) -> Any:
    if isinstance(returned, Mapping):
        yield from (_named(name, value) for name, value in returned.items())
    elif isinstance(returned, RESULTS):
        yield returned
    else:
        yield from returned or ()


async def _async_results(returned: Any) -> Any:
    if inspect.isawaitable(returned):
        for result in _results(await returned):
            yield result
    else:
        async with contextlib.aclosing(returned):
            async for result in returned:
                yield result


def _named(name: str, value: Any) -> Any:
    return replaced(value, output_name=name) if isinstance(value, RESULTS) else rs.Output(value, output_name=name)
