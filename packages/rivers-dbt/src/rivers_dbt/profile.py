"""Finds a command's target in `profiles.yml`: what to lock, and what to mask. dbt reads the file again for itself."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

import rivers_integration_kit as kit
from rivers_dbt.args import Args
from rivers_dbt.files import read_yaml, render

DATA_OPTIONS = ("--vars", "--args")
_KEY = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[:=]""")
_LONGEST_SWITCH = len("false")
_INLINE_SECRET = re.compile(r"(?:password|pwd|token)=('[^']*'|[^\s&;]+)", re.I)
_NOT_A_FILE = re.compile(r":memory:|[A-Za-z][\w+]+:")


@dataclass(frozen=True, repr=False)
class Target:
    """The rendered settings of one target. Empty when they cannot be read."""

    settings: Mapping[str, Any]
    project_dir: Path
    name: str = ""

    @property
    def is_duckdb(self) -> bool:
        return self.settings.get("type") == "duckdb"

    def duckdb_files(self, *, read_only: bool) -> list[Path]:
        """The files that dbt opens in this way: the database's own, and attached ones."""
        databases = [self.settings, *(self.settings.get("attach") or ())] if self.is_duckdb else []
        paths = [
            str(each.get("path") or ":memory:").removeprefix("ducklake:")
            for each in databases
            if isinstance(each, Mapping)
            and str(each.get("type") or "duckdb").lower() in ("duckdb", "ducklake")
            and _is_read_only(each) == read_only
        ]
        return [self.project_dir / os.path.expanduser(path) for path in paths if not _NOT_A_FILE.match(path)]

    def main_database(self) -> str | None:
        """What DuckDB calls the target's own file."""
        path = str(self.settings.get("path") or "")
        return Path(path).name.lstrip(".").split(".")[0] if path and not _NOT_A_FILE.match(path) else None

    def server(self) -> str:
        place = self.settings.get("host") or self.settings.get("account") or self.settings.get("type") or ""
        return f"{place}:{self.settings.get('port', '')}"


def target_of(args: Args, project_dir: Path) -> Target:
    """The target that dbt will pick for these arguments."""
    rendered = functools.partial(render, env=args.env, variables=cli_vars(args))
    name = args.value("--profile") or rendered(read_yaml(project_dir / "dbt_project.yml").get("profile"))
    try:
        profile = read_yaml(profiles_file(args, project_dir))[name]
        target = args.value("--target", "-t") or rendered(profile.get("target", "default"))
        return Target(dict(rendered(profile["outputs"][target])), project_dir, str(target))
    except (LookupError, TypeError, AttributeError, ValueError):
        return Target({}, project_dir)


def with_dotenv(args: Args, project_dir: Path) -> Iterator[Args]:
    """The command as dbt sees it from 1.12 on, if there is a `.env` file for it to load."""
    files = (folder / ".env" for folder in (project_dir, *project_dir.parents))
    if file := next(filter(os.path.isfile, files), None):
        with contextlib.suppress(OSError, ValueError):  # an older dbt runs whatever state the file is in
            yield Args(args.words, {name: value or "" for name, value in dotenv_values(file).items()} | dict(args.env))


def profiles_file(args: Args, project_dir: Path) -> Path:
    default = project_dir if (project_dir / "profiles.yml").exists() else Path.home() / ".dbt"
    return project_dir / (args.value("--profiles-dir") or default) / "profiles.yml"


def cli_vars(args: Args, option: str = "--vars") -> dict[str, Any]:
    try:
        given = yaml.safe_load(args.value(option) or "{}") if args.has(option) else {}
    except (yaml.YAMLError, ValueError):
        return {}
    return given if isinstance(given, dict) else {}


def secrets_of(args: Args, target: Target) -> Iterator[str]:
    """dbt's secret variables, and all that the environment, target, `--vars` or `--args` hold under a secret's name."""
    yield from (value for name, value in args.env.items() if name.startswith("DBT_ENV_SECRET") and value.strip())
    # dbt refuses its secret variables in a model, so a token that one needs has a plain name, and lands in its SQL.
    named = (value for name, value in args.env.items() if name != "PWD" and kit.is_secret_name(name))
    yield from (value for value in named if len(value.strip()) > _LONGEST_SWITCH)
    yield from _named_secrets(target.settings, is_secret=False)
    for option in filter(args.has, DATA_OPTIONS):
        given = cli_vars(args, option)
        yield from _named_secrets(given, is_secret=False) if given else _secret_lines(args.value(option) or "")


def secrets_in_broken_profile(args: Args, project_dir: Path) -> Iterator[str]:
    """dbt's error quotes the lines around a mistake in `profiles.yml`. One without a key may be part of a secret."""
    file = profiles_file(args, project_dir)
    if not read_yaml(file):
        with contextlib.suppress(OSError):
            text = file.read_text("utf-8", "replace")
            yield from _secret_lines(text)
            yield from (line.strip() for line in text.splitlines() if ":" not in line and line.strip())


def _secret_lines(broken_yaml: str) -> Iterator[str]:
    for line in broken_yaml.splitlines():
        if any(kit.is_secret_name(key) for key in _KEY.findall(line)):
            yield line.strip()


def _named_secrets(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            named = kit.is_secret_name(str(key)) or str(key).startswith("DBT_ENV_SECRET")
            yield from _named_secrets(item, named)
    elif isinstance(value, list):
        for item in value:
            yield from _named_secrets(item, is_secret)
    elif is_secret and value and not isinstance(value, bool):
        yield str(value)
    elif isinstance(value, str):
        yield from (found.strip("'") for found in _INLINE_SECRET.findall(value) if found.strip("'"))


def _is_read_only(database: Mapping[str, Any]) -> bool:
    options = {**database, **(database.get("options") or {}), **(database.get("config_options") or {})}
    return str(options.get("read_only")).lower() == "true" or str(options.get("access_mode")).lower() == "read_only"
