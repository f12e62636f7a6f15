"""Makes the entry points of the group `rivers.integrations` appear under the package of that name."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

import _rivers_integrations

PACKAGE = "rivers.integrations"
COMMANDS = f"{PACKAGE}.commands"


@dataclass(frozen=True)
class Plugin:
    """One distribution's claim to a name under `rivers.integrations`, or among the commands."""

    name: str
    module: str
    distribution: str
    version: str
    attribute: str = ""

    @property
    def disabled(self) -> bool:
        names = {name.strip() for name in os.environ.get("RIVERS_INTEGRATIONS_DISABLE", "").split(",")}
        return "*" in names or self.name in names

    def load(self, submodule: str = "") -> ModuleType:
        try:
            return importlib.import_module(self.module + submodule)
        except Exception as error:
            raise ImportError(
                f"{PACKAGE}.{self.name} comes from {self.distribution} {self.version}, which failed to import: "
                f"{type(error).__name__}: {error}"
            ) from error


@functools.cache
def installed_plugins(group: str = PACKAGE) -> tuple[Plugin, ...]:
    """Every installed plugin, disabled or not. None is imported."""
    from importlib_metadata import entry_points

    points = entry_points(group=group)
    found = (Plugin(e.name, e.module, e.dist.name, e.dist.version, e.attr or "") for e in points if e.dist)
    return tuple(sorted(found, key=lambda plugin: (plugin.name, plugin.distribution)))


def activate() -> None:
    """Install the finder by hand, for where `.pth` files do not run, such as `pip install --target`."""
    _rivers_integrations.install()
    if package := sys.modules.get(PACKAGE):
        _extend(package)
        for name in _enabled_names():
            if f"{PACKAGE}.{name}" in sys.modules and sys.modules[f"{PACKAGE}.{name}"].__name__.startswith(PACKAGE):
                raise ImportError(f"The bundled {PACKAGE}.{name} is already imported. Call activate() before that.")


def find_spec(fullname: str, path: Sequence[str] | None) -> ModuleSpec | None:
    if fullname == PACKAGE:
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:
            spec.loader = _PackageLoader(fullname, spec.origin)
        return spec
    name, dot, rest = fullname.removeprefix(f"{PACKAGE}.").partition(".")
    claims = [plugin for plugin in installed_plugins() if plugin.name == name and not plugin.disabled]
    if len(claims) > 1:
        rivals = " and ".join(plugin.distribution for plugin in claims)
        raise ImportError(f"{rivals} each provide {PACKAGE}.{name}. Uninstall all but one.")
    if not claims or (rest and not importlib.util.find_spec(f"{claims[0].module}.{rest}")):
        return None
    return ModuleSpec(fullname, _AliasLoader(claims[0], dot + rest))


class _AliasLoader(Loader):
    def __init__(self, plugin: Plugin, submodule: str) -> None:
        self.plugin, self.submodule = plugin, submodule

    def exec_module(self, module: ModuleType) -> None:
        # Python hands out whatever stands in sys.modules afterwards, and leaves that module's own name alone.
        sys.modules[module.__name__] = self.plugin.load(self.submodule)


class _PackageLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _extend(module)


def _enabled_names() -> set[str]:
    return {plugin.name for plugin in installed_plugins() if not plugin.disabled}


def _extend(package: ModuleType) -> None:
    def attribute(name: str) -> ModuleType:
        if not name.startswith("_") and name in _enabled_names():
            return importlib.import_module(f"{PACKAGE}.{name}")
        raise AttributeError(f"module {PACKAGE!r} has no attribute {name!r}")

    vars(package).update(__getattr__=attribute, __dir__=lambda: sorted({*vars(package), *_enabled_names()}))
