"""Loads a user's definitions for `doctor`, and checks what they connect to."""

import importlib
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.discovery.findings import Finding
from rivers_integration_kit.discovery.plugins import installed_plugins
from rivers_integration_kit.secrets.masker import Masker
from rivers_integration_kit.steps.resources import ToolResource

_NO_LOADER = "If rivers should load it, give its loader to the project that reads it."


def check_definitions(module: str) -> Iterator[tuple[str, Finding]]:
    """`module` is what `rivers dev` takes."""
    made: list[tuple[Sequence[rs.Asset], Mapping[str, Any]]] = []
    host.check_each_repository(lambda assets, resources: made.append((assets, resources)))
    sys.path.insert(0, ".")
    logging.disable(logging.INFO)  # the findings say what the tools would log
    try:
        importlib.import_module(module.removesuffix(".py"))
    except Exception as error:
        yield module, Finding("import", False, Masker().mask(f"{type(error).__name__}: {error}"))
        return
    if not made:
        yield module, Finding("import", False, "it makes no CodeRepository", "Name the module that rivers loads.")
        return
    assets, resources = made[-1]
    outputs = {
        output.name or "": output.metadata or {} for step in assets for output in getattr(step, "output_defs", [step])
    }
    yield module, Finding("import", True, f"{len(outputs)} assets")
    plugins = [plugin for plugin in installed_plugins() if not plugin.disabled and plugin.module in sys.modules]
    for key, resource in resources.items():
        # The `check` of a resource that is not a plugin's could do anything.
        packages = {kind.__module__.partition(".")[0] for kind in type(resource).__mro__}
        is_ours = isinstance(resource, ToolResource) or any(plugin.module in packages for plugin in plugins)
        if is_ours and (check := getattr(resource, "check", None)):
            yield from ((key, finding) for finding in check())
    for plugin in plugins:
        if check := getattr(plugin.load(), "doctor_definitions", None):
            yield from ((plugin.name, finding) for finding in check(outputs, resources))
    yield from ((module, finding) for finding in _without_loader(outputs))


def _without_loader(outputs: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    readers: dict[str, list[str]] = {}
    for name, metadata in outputs.items():
        for table in metadata.get("table/reads_unloaded", "").splitlines():
            readers.setdefault(table, []).append(name)
    for table, names in sorted(readers.items()):
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        yield Finding(table, False, f"no asset loads it. Read by {', '.join(names[:3])}{more}", _NO_LOADER, True)
