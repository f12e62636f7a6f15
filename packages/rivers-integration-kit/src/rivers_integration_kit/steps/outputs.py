"""Names, code versions and definition metadata of outputs."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import rivers as rs

from rivers_integration_kit import host

T = TypeVar("T")


def asset_name(text: str) -> str:
    """Lowercase, without quotes, and with `_` for each run of other characters than letters, digits, `_` and `.`."""
    return re.sub(r"[^\w.]+", "_", re.sub(r"""["'`]""", "", text.lower()))


def define_output(asset_def_fn: Callable[[T], rs.AssetDef], subject: T, label: str) -> rs.AssetDef:
    """Call a user's `asset_def_fn`, and check what it gives. `label` names the subject, as in "the stream orders"."""
    output = asset_def_fn(subject)
    if not isinstance(output, rs.AssetDef):
        raise TypeError(f"asset_def_fn must return an AssetDef, but gave {output!r} for {label}.")
    return output


def check_names(outputs: Iterable[tuple[str, rs.AssetDef]]) -> None:
    """Raise `ValueError` unless each output has a name of its own. Each comes with what the tool calls it."""
    owners: dict[str, str] = {}
    for owner, output in outputs:
        if not output.name:
            raise ValueError(f"The output of {owner} has no name. Give it one in asset_def_fn.")
        if output.name in owners:
            raise ValueError(
                f"{owners[output.name]} and {owner} both get the output name {output.name!r}. "
                "Give them different names with an asset_def_fn."
            )
        owners[output.name] = owner


def code_version(*parts: Any) -> str:
    """A short hash of JSON-like values. The order of a dict's keys does not change it."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def complete(
    output: rs.AssetDef,
    *,
    metadata: Mapping[str, str] | None = None,
    code_version: str | None = None,
    deps: Iterable[str] = (),
) -> rs.AssetDef:
    """Add what the plugin knows to an output, in place. What the user's `asset_def_fn` set stays."""
    output.metadata = {**(metadata or {}), **(output.metadata or {})}
    output.code_version = output.code_version or code_version
    present = output.deps
    known = {dep.name for dep in present}
    output.deps = [*present, *(rs.AssetDef.dep(name) for name in dict.fromkeys(deps) if name not in known)]
    return output


class About(NamedTuple):
    description: str | None
    owner: str | None


def about(run: host.Run, output: str) -> About:
    metadata = getattr(run.definition(output), "metadata", None) or {}
    return About(metadata.get("table/description"), metadata.get("table/owner"))
