"""Steps and their contexts."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import rivers as rs

from rivers_integration_kit.discovery.versions import TestedVersions

if TYPE_CHECKING:
    Context = rs.AssetExecutionContext[Any]
else:
    Context = rs.AssetExecutionContext  # rivers would take `Any` for the class of the asset's config

RIVERS = TestedVersions("rivers", ("0.6.2",))

_Check = Callable[[Sequence[rs.Asset], Mapping[str, Any]], None]

_checks: list[_Check] = []
_plain_init: Any = rs.CodeRepository.__init__


def lead_output(context: Context) -> str:
    """The one output whose failure makes rivers skip the step's dependents."""
    return context.output_selection[0]


@functools.cache
def prove_lead_rule() -> None:
    """The gate rests on `lead_output`, so on an untested rivers we try it out."""
    if RIVERS.covers():
        return

    def step(context: Context) -> Iterator[rs.Materialization]:
        others = (name for name in context.output_selection if name != lead_output(context))
        yield from (rs.Materialization(output_name=name) for name in others)

    ran = []
    names = ["first", "second"]
    readers = [rs.Asset(name=f"{name}_reader", deps=[rs.AssetDef.dep(name)])(lambda: ran.append(1)) for name in names]
    assets: list[Any] = [rs.Asset.from_multi(step, output_defs=[rs.AssetDef(name) for name in names]), *readers]
    with rs.CodeRepository(assets, default_executor=rs.Executor.in_process()) as repository:
        repository.resolve(rs.Storage.memory())
        repository.materialize(raise_on_error=False)
    if ran:
        raise RIVERS.lapsed("keep bad data from downstream steps")


def refuse_merged_step(context: Context, own_outputs: Container[str]) -> None:
    """rivers runs multi-assets that share a name as one step, with the first one's body."""
    if others := [name for name in context.output_selection if name not in own_outputs]:
        raise ValueError(
            f"Two steps are named {context.asset_name!r}, so this one was also asked for {', '.join(others)}. "
            "Give each its own name=."
        )


def policy_fields(policy: rs.RetryPolicy) -> dict[str, Any]:
    """A policy shows only `max_retries`, but pickles as JSON."""
    fields: dict[str, Any] = json.loads(policy.__reduce__()[1][0])
    return fields


def policy_from(fields: Mapping[str, Any]) -> rs.RetryPolicy:
    rebuild: Any = rs.RetryPolicy().__reduce__()[0]
    return cast(rs.RetryPolicy, rebuild(json.dumps(fields)))


def standing_in(context: Context, **attributes: Any) -> Context:
    """The context with other attributes. It takes none itself, and a new one would lose what the body registers."""
    return cast(Context, _StandIn(context, attributes))


class _StandIn:
    def __init__(self, context: Context, attributes: Mapping[str, Any]) -> None:
        vars(self).update(attributes, _context=context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return rs.AssetExecutionContext


def set_aside(context: Context) -> Callable[[], None]:
    """Take what the body registered for the output that it just yielded. The returned function puts it back."""
    metadata: Mapping[str, Any] = context.output_metadata or {}
    version = context.drain_data_version()

    def restore() -> None:
        context.add_output_metadata(dict(metadata))
        if version is not None:
            context.register_data_version(version)

    return restore


def injected_parameters(body: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that rivers fills. It passes them all by position, keyword-only ones too."""
    parameters = inspect.signature(body).parameters.values()
    return [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def is_context(parameter: inspect.Parameter) -> bool:
    return parameter.name == "context" or "AssetExecutionContext" in str(parameter.annotation)


def function_of(step: rs.Asset) -> Any:
    return step._asset_fn  # a property, although the stub has a method


def output_names(step: rs.Asset) -> list[str]:
    return [output.name or "" for output in step.output_defs] if isinstance(step, rs.MultiAsset) else [step.name]


def shared_deps(step: rs.Asset) -> list[str]:
    """The names that all of a step's outputs wait for. Its parameters may also name resources."""
    names = [dep.name for dep in step.deps or ()]
    with contextlib.suppress(ValueError):  # a built-in function has no signature
        names += inspect.signature(function_of(step)).parameters
    return names


def check_each_repository(check: _Check) -> None:
    """Call `check` with the steps and the resources of each new `CodeRepository`. rivers has no hook for that."""

    def initialize(repository: rs.CodeRepository, assets: Any = (), *args: Any, **options: Any) -> None:
        if _plain_init is not object.__init__:
            _plain_init(repository, assets, *args, **options)
        steps = [asset for asset in assets or () if isinstance(asset, rs.Asset) and not asset.is_external]
        for each in _checks:
            each(steps, options.get("resources") or {})

    if check not in _checks:
        _checks.append(check)
    rs.CodeRepository.__init__ = initialize  # type: ignore[method-assign, assignment]
