"""Finds a command's target in `profiles.yml`, to know where it writes. dbt reads the file again for itself."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dotenv import dotenv_values

import rivers_integration_kit as kit
from rivers_dbt.definition.profile import ProfileTarget
from rivers_dbt.definition.project_files import read_yaml, render
from rivers_dbt.plan.args import Args


def target_of(args: Args, project_dir: Path) -> ProfileTarget:
    """The target that dbt will pick for these arguments."""
    rendered = functools.partial(render, env=args.env, variables=args.mapping("--vars"))
    name = args.value("--profile") or rendered(read_yaml(project_dir / "dbt_project.yml").get("profile"))
    try:
        profile = read_yaml(profiles_file(args, project_dir))[name]
        target = args.value("--target", "-t") or rendered(profile.get("target", "default"))
        return ProfileTarget(dict(rendered(profile["outputs"][target])), project_dir, str(target))
    except (LookupError, TypeError, AttributeError, ValueError):
        return ProfileTarget({}, project_dir)


def with_dotenv(args: Args, project_dir: Path) -> Iterator[Args]:
    """The command as dbt sees it from 1.12 on, if there is a `.env` file for it to load."""
    files = (folder / ".env" for folder in (project_dir, *project_dir.parents))
    if file := next(filter(os.path.isfile, files), None):
        with contextlib.suppress(OSError, ValueError):  # an older dbt runs whatever state the file is in
            yield Args(args.words, {name: value or "" for name, value in dotenv_values(file).items()} | dict(args.env))


def profiles_file(args: Args, project_dir: Path) -> Path:
    default = project_dir if (project_dir / "profiles.yml").exists() else Path.home() / ".dbt"
    return project_dir / (args.value("--profiles-dir") or default) / "profiles.yml"


def locked(
    targets: Sequence[ProfileTarget], tables: Iterable[kit.TableAddress], log: logging.Logger, *, hooks: bool
) -> contextlib.AbstractContextManager[None]:
    files = [file for target in targets for file in target.duckdb_files(read_only=False)]
    # Locked by name alone: that keeps our writers out, and does not wait for other programs that only read.
    read = [os.path.realpath(file) for target in targets for file in target.duckdb_files(read_only=True)]
    addresses = [] if files else [target.locate(table) for table in tables for target in targets]
    turns = [f"the on-run hooks of {target.database_address()}" for target in targets if hooks and not files]
    return kit.locked(tables=[*read, *addresses, *turns], duckdb_files=files, log=log)
