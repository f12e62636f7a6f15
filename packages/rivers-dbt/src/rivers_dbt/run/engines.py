"""Tells dbt v2, the program in Rust, from dbt v1, which is in Python."""

import functools
import importlib.metadata
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import rivers_integration_kit as kit

# v1's help names no version. Its `--version` does, but asks PyPI first.
_HEADING = re.compile(r"(dbt[\w-]*) (\d+\.\d+[\w.+-]*)")
_ANSWERS_WITHIN = 120.0


class Engine(NamedTuple):
    """A dbt. `version` is empty for a v1 that does not tell it."""

    name: str
    version: str

    @property
    def is_v2(self) -> bool:
        return int(self.version.partition(".")[0] or 1) >= 2


_V1 = Engine("dbt-core", "")
_by_file: dict[tuple[str, int], Engine] = {}


@functools.cache
def installed_v2() -> str | None:
    """The program, if the dbt that is installed beside rivers is v2. It cannot run in our worker."""
    installed = next(iter(_distributions(sys.path)), None)
    if not installed or not Engine(installed.name, installed.version).is_v2:
        return None
    programs = (file.locate() for file in installed.files or () if file.name in ("dbt", "dbt.exe"))
    return next(map(os.path.abspath, programs), "dbt")


def engine_of(executable: str | None, env: Mapping[str, str], cwd: Path | None = None) -> Engine:
    """None is our worker. A program that cannot be started counts as v1: the real command then says what is wrong."""
    program = executable and shutil.which(executable, path=env.get("PATH"))
    if not program:
        return _V1
    key = (os.path.abspath(program), os.stat(program).st_mtime_ns)
    if key not in _by_file:
        if not (engine := _installed_as(program) or _ask(program, env, cwd)):
            return _V1
        _by_file[key] = engine
    return _by_file[key]


def runs_here(executable: str | None) -> bool:
    """Our worker or dbt itself. A wrapper script may run it where only some of our folders can be seen."""
    return not executable or bool((program := shutil.which(executable)) and _installed_as(program))


def _distributions(folders: Iterable[str]) -> list[importlib.metadata.Distribution]:
    """dbt-core, and then Fusion, whose distribution is `dbt`."""
    path = list(folders)
    return [each for name in ("dbt-core", "dbt") for each in importlib.metadata.distributions(name=name, path=path)]


def _installed_as(program: str) -> Engine | None:
    """Reading an environment's metadata spares the seconds that v1 takes to start."""
    file = Path(program).resolve()
    folders = [*file.parent.parent.glob("lib/python*/site-packages"), file.parent.parent / "Lib" / "site-packages"]
    installed = _distributions(map(str, folders)) if file.stem == "dbt" else []
    # With both in one environment, the program is that of whichever came last.
    return Engine(installed[0].name, installed[0].version) if len(installed) == 1 else None


def _ask(program: str, env: Mapping[str, str], cwd: Path | None) -> Engine | None:
    process = kit.Process([program, "--help"], name="dbt", env=env, cwd=cwd, timeout=_ANSWERS_WITHIN)
    try:
        headings = [found for line in process if (found := _HEADING.match(line.raw))]
    except kit.ToolError:
        return None
    if process.returncode:
        return None
    return Engine(*headings[0].groups()) if headings else _V1
