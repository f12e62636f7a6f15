"""What `rivers-integrations doctor` says about dbt, and what `DbtResource.check()` finds."""

import importlib.metadata
import os
import re
import shutil
from collections.abc import Iterator

import rivers_integration_kit as kit
from rivers_dbt.compat.versions import RELEASES, patches_apply
from rivers_dbt.errors import INSTALL_DBT
from rivers_dbt.run.engines import engine_of, installed_v2
from rivers_dbt.run.run import DbtInvocation
from rivers_dbt.run.settings import Settings

_OLDEST = (1, 9)


def doctor() -> Iterator[kit.Finding]:
    """Name the engine: the program in `DBT_EXECUTABLE`, or else the dbt that is installed here."""
    if executable := os.environ.get("DBT_EXECUTABLE") or installed_v2():
        return _of_program(executable)
    return _of_installed_v1()


def _of_program(executable: str) -> Iterator[kit.Finding]:
    found = shutil.which(executable)
    fix = "Point DBT_EXECUTABLE at a dbt program, or unset it."
    yield kit.Finding("dbt executable", bool(found), found or f"{executable} is not a program", fix)
    if found:
        engine = engine_of(found, os.environ)
        yield kit.Finding("dbt engine", True, f"v{2 if engine.is_v2 else 1} ({' '.join(filter(None, engine))})")
        if engine.version:
            yield kit.TestedVersions("dbt-core", RELEASES).finding(engine.version)


def _of_installed_v1() -> Iterator[kit.Finding]:
    installed = [each for each in importlib.metadata.distributions() if re.match(r"dbt[-_]", each.name or "")]
    core = next((each.version for each in installed if each.name in ("dbt-core", "dbt_core")), "")
    recent = tuple(map(int, re.findall(r"\d+", core)[:2])) >= _OLDEST
    yield kit.Finding("dbt-core 1.9 or later", recent, core or "not installed", INSTALL_DBT)
    adapters = sorted(f"{each.name} {each.version}" for each in installed if _is_adapter(each))
    yield kit.Finding("dbt adapter", bool(adapters), ", ".join(adapters) or "none installed", INSTALL_DBT)
    if recent:
        yield kit.Finding("dbt engine", True, f"v1 (dbt-core {core}), in a warm process")
        yield kit.TestedVersions("dbt-core", RELEASES).finding(core)
        on = patches_apply()
        detail = "on" if on else "off: this dbt is newer than those tested, or RIVERS_DBT_PATCHES is 0"
        yield kit.Finding("speed patches", on, detail, "dbt works without them, more slowly.", optional=True)


def _is_adapter(distribution: importlib.metadata.Distribution) -> bool:
    return any(file.match("dbt/adapters/*/__version__.py") for file in distribution.files or ())


def check(settings: Settings) -> list[kit.Finding]:
    """The findings of `dbt debug --connection`."""
    subject = "dbt connection"
    try:
        DbtInvocation(settings, ["debug", "--connection"]).wait()
    except (kit.ToolError, ValueError) as error:  # the second for a variable that is not set
        return [kit.Finding(subject, False, str(error), "Correct the target in profiles.yml, or start its warehouse.")]
    return [kit.Finding(subject, True, f"dbt can connect for {settings.project_dir}")]
