"""Writes `definitions.py` for what the plugins find in the working directory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rivers_integration_kit.discovery.findings import Finding
from rivers_integration_kit.discovery.plugins import installed_plugins
from rivers_integration_kit.discovery.starters import Setup, Starter

MODULE = "definitions"
MOST_LEVELS, MOST_FILES = 4, 200_000
_NOT_THE_USERS = ("__pycache__", "node_modules", "site-packages")


class Refusal(Exception):
    """Why `init` writes nothing."""


def set_up(*, example: bool) -> tuple[list[tuple[str, Finding]], list[Path]]:
    """The findings of each plugin, and the files that were written."""
    modules = {plugin.name: plugin.load() for plugin in installed_plugins() if not plugin.disabled}
    offered = {name: module.starter for name, module in modules.items() if hasattr(module, "starter")}
    starters: dict[str, Starter] = dict(sorted(offered.items(), key=lambda item: not item[1].is_loader))
    if not starters:
        raise Refusal(
            "No installed plugin can set a project up. Install rivers-dbt or rivers-sling, by path or git URL."
        )
    examples = _examples(starters) if example else {}
    if there := [path for path in (f"{MODULE}.py", MODULE, *examples) if os.path.lexists(path)]:
        raise Refusal(f"{there[0]} is already there, and init overwrites nothing. Move it away, or use another folder.")
    written = [_write(path, text) for path, text in examples.items()]

    files, setups = list(_files()), {}
    loaders: list[str] = []
    for name, starter in starters.items():
        setups[name] = starter.find(files, tuple(loaders))
        loaders += setups[name].steps if starter.is_loader else ()
    if any(setup.steps for setup in setups.values()):
        written.append(_write(f"{MODULE}.py", _source([setup for setup in setups.values() if setup.steps])))
    return [(name, finding) for name, setup in setups.items() for finding in setup.findings], written


def _examples(starters: Mapping[str, Starter]) -> dict[str, str]:
    files: dict[str, str] = {}
    is_loaded = False
    for starter in starters.values():
        if starter.example and not (starter.is_loader and is_loaded):
            files |= starter.example(is_loaded)
            is_loaded |= starter.is_loader
    return files


def _files() -> Iterator[Path]:
    count = 0
    for folder, folders, names in os.walk("."):
        is_searched = len(Path(folder).parts) < MOST_LEVELS
        folders[:] = sorted(name for name in folders if is_searched and _is_the_users(Path(folder, name)))
        if (count := count + len(names)) > MOST_FILES:
            raise Refusal(f"There are more than {MOST_FILES:,} files here. Run init in your project's own folder.")
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _is_the_users(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (folder.name.startswith(".") or folder.name in _NOT_THE_USERS or is_environment)


def _source(setups: Sequence[Setup]) -> str:
    imports = sorted({line for setup in setups for line in setup.imports})
    steps = ", ".join(f"*{name}" for setup in setups for name in setup.steps)
    resources = [f"        {Setup.literal(key)}: {code}," for setup in setups for key, code in setup.resources.items()]
    repository = ["repo = rs.CodeRepository(", f"    assets=[{steps}],", "    resources={", *resources, "    },", ")"]
    parts = ["\n".join(["import rivers as rs", *imports]), *(setup.code for setup in setups), "\n".join(repository)]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _write(name: str, text: str) -> Path:
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path
