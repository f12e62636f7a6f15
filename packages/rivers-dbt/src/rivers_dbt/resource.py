"""The resource that runs dbt."""

import os
from collections.abc import Generator, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue, PrivateAttr, model_validator
from pydantic_settings import SettingsConfigDict

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.definition.step import Definition, Inputs
from rivers_dbt.doctor import check
from rivers_dbt.plan import actions
from rivers_dbt.plan.args import Args, words_of
from rivers_dbt.run.engines import installed_v2
from rivers_dbt.run.run import DbtInvocation
from rivers_dbt.run.settings import ProjectFields, Settings, absolute, absolute_profiles_dir, absolute_program

IS_DBT_STEP = "dbt/step"
_INHERITED = ("profiles_dir", "profile", "target", "executable")


class DbtResource(kit.ToolResource):
    """Runs dbt commands.

    A field that is not given comes from the `DbtProject`, if `project_dir` is one, and otherwise from
    `DBT_PROJECT_DIR`, `DBT_PROFILES_DIR`, `DBT_PROFILE`, `DBT_TARGET` or `DBT_EXECUTABLE`. The other fields can come
    from variables such as `RIVERS_DBT_TIMEOUT`. Relative directories are resolved when the resource is made. dbt itself
    runs in the project's directory.

    Attributes:
        project_dir: The directory with `dbt_project.yml`, or a `DbtProject`.
        profiles_dir: The directory with `profiles.yml`. Without one, dbt looks in the project and in `~/.dbt`.
        profile: dbt's `--profile`.
        target: dbt's `--target`.
        executable: A dbt program to run instead of the dbt-core that is installed here.
        state_path: dbt's `--state`, relative to the project.
        vars: Added to the project's, for dbt's `--vars`.
        env: Added to the project's, for dbt's environment.
        timeout: Seconds that one dbt command may run.
        idle_timeout: Seconds that one dbt command may be silent.
        column_schema: Record each table's columns as `rivers/schema`.
        compiled_sql: Record `dbt/compiled_sql`.
        row_count: Record `dbt/row_count`, at the cost of a query for each output.
        failing_rows: How many of the rows that fail a test to show in its error. They can be personal data.
        reuse: Leave a model alone when building it could not change it.
    """

    # Not DBT_: a profile's own DBT_TIMEOUT must not become this resource's timeout.
    model_config = SettingsConfigDict(env_prefix="RIVERS_DBT_")

    project_dir: Path
    profiles_dir: Path | None = None
    profile: str | None = None
    target: str | None = None
    executable: str | None = None
    state_path: Path | None = None
    vars: dict[str, JsonValue | date] = Field(default={}, repr=False)
    env: dict[str, str] = Field(default={}, repr=False)
    column_schema: bool = True
    compiled_sql: bool = True
    row_count: bool = False
    failing_rows: int = Field(default=0, ge=0)
    reuse: bool = False

    _definition: Definition | None = PrivateAttr(default=None)

    def __init__(self, project_dir: str | Path | ProjectFields | None = None, **fields: Any) -> None:
        super().__init__(**(fields if project_dir is None else fields | {"project_dir": project_dir}))

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields: dict[str, Any] = {
            name: value for name in ("project_dir", *_INHERITED) if (value := os.getenv(f"DBT_{name.upper()}"))
        }
        if isinstance(project := given.get("project_dir"), ProjectFields):
            fields |= {name: value for name in _INHERITED if (value := getattr(project, name)) is not None}
            fields["state_path"] = project.state_path
            added = {name: {**getattr(project, name), **given.get(name, {})} for name in ("vars", "env")}
            given = {**given, **added, "project_dir": project.project_dir}
        return fields | given

    def model_post_init(self, context: Any, /) -> None:
        self.project_dir = absolute(self.project_dir)
        self.profiles_dir = self.profiles_dir and absolute_profiles_dir(self.profiles_dir, self.project_dir)
        self.executable = absolute_program(self.executable)

    def cli(
        self, args: Sequence[str], context: kit.Context | None = None, *, target_path: str | Path | None = None
    ) -> DbtInvocation:
        """A dbt command that has not started yet.

        dbt's messages go to the step's log, or without a context to the logger `rivers.integrations.dbt.resource`.
        When you leave its loop early, dbt is interrupted so that it cancels its queries, and killed 25 seconds later.

        Args:
            args: What follows `dbt` on a command line, such as `["build", "--full-refresh"]`.
            context: In the body of `DbtProject.assets`, makes dbt run the selected outputs in the run's partition.
            target_path: Where to keep dbt's artifacts and log, relative to the project. By default they end with
                the command, and dbt's pointers to them are left out of the log.
        """
        if context and not self._definition and IS_DBT_STEP in (kit.memory_of(context) or ()):
            raise TypeError(
                f"{context.asset_name!r} must take its DbtResource as a parameter, as in `dbt: DbtResource`. "
                "One that the body makes itself does not know the outputs."
            )
        definition = self._definition
        settings = settings_of(self, definition.target_dir, definition.inputs) if definition else settings_of(self)
        words, action = words_of(args), kit.action_of(context)
        if context and definition and action:
            acting = actions.in_action(Args.parse(words, {}), action)
            if not acting or (action == actions.TEST.name and _has_tested(context, definition)):
                return _Skipped(settings, words)
            words, definition = list(acting.words), actions.with_all_tests(definition, context.output_selection)
        return DbtInvocation(settings, words, context, definition, target_path)

    def check(self) -> list[kit.Finding]:
        """Whether `dbt debug` can read the profile and connect. It builds nothing, and does not raise."""
        return check(settings_of(self))


class _Skipped(DbtInvocation):
    """A command of the body that an action has no use for."""

    def _run(self) -> Generator[kit.Result, None, None]:
        yield from ()


def _has_tested(context: kit.Context, definition: Definition) -> bool:
    """Of `seed`, `run` and `test` in one attempt of a body, only the first has to become `test`."""
    memory = None if definition.shared else kit.memory_of(context)
    if memory is None:
        return False
    earlier, memory["dbt/tested"] = memory.get("dbt/tested"), context
    return earlier is context


def bind(definition: Definition, argument: Any) -> Any:
    """If a body's argument is a `DbtResource`, a copy of it that knows the step's outputs."""
    if not isinstance(argument, DbtResource):
        return argument
    bound = argument.model_copy()
    bound._definition = definition
    return bound


def settings_of(resource: DbtResource, target_dir: Path = Path("target"), inputs: Inputs | None = None) -> Settings:
    """`inputs` are the project's. The resource has those too, unless a run's override has replaced a whole field."""
    return Settings(
        project_dir=resource.project_dir,
        target_dir=target_dir,
        profiles_dir=resource.profiles_dir,
        profile=resource.profile,
        target=resource.target,
        executable=resource.executable or installed_v2(),
        state_path=resource.state_path,
        inputs=(inputs or Inputs()).under(Inputs(resource.vars, resource.env)),
        timeout=resource.timeout,
        idle_timeout=resource.idle_timeout,
        reuse=resource.reuse,
        report=ReportOptions(
            resource.column_schema, resource.compiled_sql, resource.row_count, failing_rows=resource.failing_rows
        ),
    )
