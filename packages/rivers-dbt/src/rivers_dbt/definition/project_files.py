"""The files of a dbt project."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

import rivers_integration_kit as kit

_FOLDERS = {
    "model-paths": "models",
    "seed-paths": "seeds",
    "macro-paths": "macros",
    "snapshot-paths": "snapshots",
    "test-paths": "tests",
    "analysis-paths": "analyses",
    "function-paths": "functions",
    "docs-paths": "docs",
}
_OLD_KEYS = {"model-paths": "source-paths", "seed-paths": "data-paths"}
_PARSED = (".sql", ".py", ".csv", ".yml", ".yaml", ".md", ".js", ".jinja", ".jinja2", ".j2")
_SETTINGS = ("dbt_project.yml", "selectors.yml", "vars.yml", "catalogs.yml", ".dbtignore", ".env")
_ONLY_ENV_VAR = re.compile(
    r"""\{\{ *env_var\((['"])(?P<name>\w+)\1(?:, *(?:(['"])(?P<text>[^'"\\\n]*)\3|(?P<number>[1-9]\d*)))?\)"""
    r"(?: *\| *as_(?:bool|native|number|text))? *\}\}"
)
ENV_VAR = re.compile(r"""\benv_var\s*\(\s*["'](\w+)""")
PACKAGE_LISTS = ("packages.yml", "dependencies.yml", "package-lock.yml")


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's mapping. Empty when it is missing or broken: dbt reads the same file, and says what is wrong."""
    try:
        content = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def file_hash(path: Path) -> str:
    """Empty when it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def render(value: Any, env: Mapping[str, str], variables: Mapping[str, Any]) -> Any:
    """Fill in the `env_var()` and `var()` calls of a settings file. A text that needs more becomes None."""
    if isinstance(value, dict):
        return {key: render(item, env, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [render(item, env, variables) for item in value]
    if not isinstance(value, str) or not re.search(r"\{[{%]", value):
        return value
    if found := _ONLY_ENV_VAR.fullmatch(value):  # the usual case, and every process would pay to import Jinja
        return env.get(found["name"], found["text"] or found["number"] or "")
    from jinja2.sandbox import SandboxedEnvironment

    jinja = SandboxedEnvironment(finalize=lambda result: "" if result is None else result)
    jinja.filters |= dict.fromkeys(("as_bool", "as_native", "as_number", "as_text"), str)
    try:
        return jinja.from_string(value).render(
            env_var=lambda var, default=None: env.get(var, default),
            var=lambda var_name, default=None: variables.get(var_name, default),
        )
    except Exception:  # dbt offers more functions than these two, and reports a real mistake itself
        return None


def package_dirs(project_dir: Path) -> dict[str, Path]:
    """The installed packages, by name."""
    setting = render(read_yaml(project_dir / "dbt_project.yml").get("packages-install-path"), os.environ, {})
    folder = project_dir / (setting or "dbt_packages")
    return {str(read_yaml(file).get("name")): file.parent for file in sorted(folder.glob("*/dbt_project.yml"))}


def parsed_files(project_dir: Path) -> Iterator[str]:
    """Every file of the project and its packages that dbt parses, in a fixed order."""
    return (path for path, status in _walk(project_dir) if stat.S_ISREG(status.st_mode))


class Survey(NamedTuple):
    """The state of the parsed files, from their directory entries alone.

    Attributes:
        fingerprint: Changes when one is written, replaced, added or removed.
        newest: When the last of that happened, in nanoseconds, unless a copy has kept an older time.
    """

    fingerprint: str
    newest: int


def survey(project_dir: Path) -> Survey:
    found = list(_walk(project_dir))
    files = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in found if stat.S_ISREG(s.st_mode)]
    return Survey(kit.code_version(files), max((status.st_mtime_ns for _, status in found), default=0))


def _walk(project_dir: Path) -> Iterator[tuple[str, os.stat_result]]:
    for path in _paths(project_dir):
        with contextlib.suppress(OSError):  # an editor's lock is a link to nothing
            yield path, os.stat(path)


def _paths(project_dir: Path) -> Iterator[str]:
    """The parsed files and their folders."""
    for root in (project_dir, *package_dirs(project_dir).values()):
        yield from (str(root / name) for name in _SETTINGS)
        settings = read_yaml(root / "dbt_project.yml")
        lists = (settings.get(key) or settings.get(_OLD_KEYS.get(key, key)) or [name] for key, name in _FOLDERS.items())
        listed = [str(name) for each in lists if isinstance(each, list) for name in each]  # dbt refuses anything else
        for folder in filter(None, render(listed, os.environ, {})):
            for parent, folders, names in os.walk(root / folder):
                folders.sort()
                yield parent
                yield from (os.path.join(parent, name) for name in sorted(names) if name.lower().endswith(_PARSED))
