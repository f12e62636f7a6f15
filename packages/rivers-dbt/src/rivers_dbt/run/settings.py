"""Where a project, its profile and its dbt are."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.definition.step import Inputs
from rivers_dbt.plan.args import Args

# Parsing runs no model, so a model that reads its partition without a default can be given any.
_ANY_PARTITION = {
    "RIVERS_PARTITION_KEY": "1970-01-01",
    "RIVERS_PARTITION_START": "1970-01-01 00:00:00",
    "RIVERS_PARTITION_END": "1970-01-02 00:00:00",
}
_ONLY_PARSE = ("parse", "ls", "list")


class ProjectFields(BaseModel):
    """The part of a `DbtProject` that a `DbtResource` inherits."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    project_dir: Path
    profiles_dir: Path | None = None
    profile: str | None = None
    target: str | None = None
    executable: str | None = None
    state_path: Path | None = None
    vars: dict[str, JsonValue | date] = Field(default={}, repr=False)
    env: dict[str, str] = Field(default={}, repr=False)


@dataclass(frozen=True)
class Settings:
    """What a project and a resource both say about running dbt. `target_dir` holds the project's manifest."""

    project_dir: Path
    target_dir: Path
    profiles_dir: Path | None = None
    profile: str | None = None
    target: str | None = None
    executable: str | None = None
    state_path: Path | None = None
    inputs: Inputs = field(default_factory=Inputs)
    timeout: float | None = None
    idle_timeout: float | None = None
    reuse: bool = False
    report: ReportOptions = field(default_factory=ReportOptions)

    def args(self, words: Sequence[str]) -> Args:
        """The command for this project, in this process's environment. What `words` say wins."""
        args = Args.parse(words, {**os.environ, **self.inputs.env})
        if not args.command:
            return args
        if args.command in _ONLY_PARSE:
            args = Args(args.words, {**_ANY_PARTITION, **args.env})
        if self.state_path and args.command != "retry":  # which takes its own last results for the state
            name = "DBT_ENGINE_STATE" if "DBT_ENGINE_STATE" in args.env else "DBT_STATE"
            args = Args(args.words, {**args.env, name: str(self.project_dir / self.state_path)})
        args = (
            args.with_vars(self.inputs.vars)
            .default("--project-dir", self.project_dir)
            .default("--profiles-dir", self.profiles_dir)
        )
        return args.default("--profile", self.profile).default("--target", self.target, "-t")


def absolute(path: str | Path) -> Path:
    """The path as any worker can use it. One that starts with a `${VAR}` is left for the process that runs dbt."""
    return Path(path) if str(path).startswith("$") else Path(os.path.abspath(os.path.expanduser(path)))


def absolute_profiles_dir(profiles_dir: str | Path, project_dir: Path) -> Path:
    """A relative path starts from the working directory, or from the project if the file is only there."""
    here, there = absolute(profiles_dir), project_dir / profiles_dir
    return absolute(there) if not (here / "profiles.yml").exists() and (there / "profiles.yml").exists() else here


def absolute_program(program: str | None) -> str | None:
    """A bare name is left for `PATH`."""
    return str(absolute(program)) if program and os.path.dirname(program) else program
