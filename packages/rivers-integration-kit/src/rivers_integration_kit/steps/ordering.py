"""Refuses a repository in which another asset sits between two outputs of one step.

rivers would run that asset before or after the whole step, on old data, and report success.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import rivers as rs

from rivers_integration_kit import host

_NOTE = "_rivers_kit_order"


class _Note(NamedTuple):
    deps: Mapping[str, list[str]]
    advice: str


def watch(step: rs.MultiAsset, outputs: Iterable[rs.AssetDef], advice: str) -> rs.MultiAsset:
    """Note the deps of a step's outputs, which rivers does not read back."""
    deps = {output.name or "": [dep.name for dep in output.deps] for output in outputs}
    vars(host.function_of(step))[_NOTE] = _Note(deps, advice)
    if len(deps) > 1 and any(name not in deps for names in deps.values() for name in names):
        host.check_each_repository(_refuse_detours)
    return step


def _refuse_detours(steps: Sequence[rs.Asset], _resources: object = None) -> None:
    notes: list[_Note | None] = [getattr(host.function_of(step), _NOTE, None) for step in steps]
    step_of = {name: number for number, step in enumerate(steps) for name in host.output_names(step)}
    needs = [
        {*host.shared_deps(step), *(dep for deps in (note.deps.values() if note else ()) for dep in deps)}
        for step, note in zip(steps, notes, strict=True)
    ]
    for step, note in zip(steps, notes, strict=True):
        if note and len(note.deps) > 1 and (found := _detour(note.deps, step_of, needs)):
            first, between, last = found
            raise ValueError(
                f"{between} comes after {first} and before {last}, but those two are outputs of the one step "
                f"{step.name}, so rivers cannot run the three in order. {note.advice}"
            )


def _detour(
    own: Mapping[str, list[str]], step_of: Mapping[str, int], needs: Sequence[set[str]]
) -> tuple[str, str, str] | None:
    """A path that leaves these outputs and comes back to them: its start, an asset on it, and its end.

    Other steps run whole too, so each of their outputs waits for all that the step needs.
    """
    stack = [(dep, dep, name) for name, deps in own.items() for dep in deps if dep not in own]
    seen = set[int]()
    while stack:
        name, between, last = stack.pop()
        if name in own:
            return name, between, last
        if name in step_of and step_of[name] not in seen:
            seen.add(step_of[name])
            stack += [(dep, between, last) for dep in sorted(needs[step_of[name]])]
    return None
