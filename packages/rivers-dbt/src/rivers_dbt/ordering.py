"""Refuses a repository in which another asset sits between two outputs of one step.

rivers would run that asset before or after the whole step, on old data, and report success. A step cannot see the
graph, and rivers has no hook for checking one, so the check is attached to `CodeRepository`'s constructor.
"""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import rivers as rs

_DEPS = "_rivers_dbt_deps"
_plain_init: Any = rs.CodeRepository.__init__


def watch(asset: rs.MultiAsset, outputs: Iterable[rs.AssetDef]) -> rs.MultiAsset:
    """Note the deps of a step's outputs, which rivers does not read back."""
    deps = {output.name: [dep.name for dep in output.deps] for output in outputs}
    setattr(asset._asset_fn, _DEPS, deps)
    if len(deps) > 1 and any(name not in deps for names in deps.values() for name in names):
        rs.CodeRepository.__init__ = _checking_init  # type: ignore[method-assign, assignment]
    return asset


def _checking_init(repository: rs.CodeRepository, assets: Any = (), *args: Any, **options: Any) -> None:
    if _plain_init is not object.__init__:
        _plain_init(repository, assets, *args, **options)
    steps = [asset for asset in assets or () if isinstance(asset, rs.Asset) and not asset.is_external]
    watched = [step for step in steps if step.is_multi and len(getattr(step._asset_fn, _DEPS, ())) > 1]
    graph = {name: deps for step in steps for name, deps in _deps_of(step).items()} if watched else {}
    for step in watched:
        if found := _detour(getattr(step._asset_fn, _DEPS), graph):
            first, between, last = found
            raise ValueError(
                f"{between} comes after {first} and before {last}, but those two are outputs of the one step "
                f"{step.name}, so rivers cannot run the three in order. Use DbtProject.model_assets(), or split the "
                "models into two definitions with select= and exclude=."
            )


def _deps_of(asset: rs.Asset) -> dict[str, list[str]]:
    function = asset._asset_fn  # a property, although the stub has a method
    shared = [*(dep.name for dep in asset.deps or ()), *inspect.signature(function).parameters]
    names = [output.name or "" for output in asset.output_defs] if isinstance(asset, rs.MultiAsset) else [asset.name]
    known = getattr(function, _DEPS, None)
    return {name: shared if known is None else known[name] for name in names}


def _detour(own: Mapping[str, list[str]], graph: Mapping[str, list[str]]) -> tuple[str, str, str] | None:
    """A path that leaves these outputs and comes back to them: its start, an asset on it, and its end."""
    stack = [(dep, dep, name) for name, deps in own.items() for dep in deps if dep not in own]
    seen = set[str]()
    while stack:
        name, between, last = stack.pop()
        if name in own:
            return name, between, last
        if name not in seen:
            seen.add(name)
            stack += [(dep, between, last) for dep in graph.get(name, ())]
    return None
