"""A dbt project, and the assets that its manifest defines."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import rivers as rs
from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationInfo, field_validator

import rivers_integration_kit as kit
from rivers_dbt.definition.manifest import Manifest, manifest_at
from rivers_dbt.definition.node import DbtNode, meta_of, node_of
from rivers_dbt.definition.outputs import Outputs
from rivers_dbt.definition.partition_mappings import mapped_deps
from rivers_dbt.definition.selection import Selection, source_pattern
from rivers_dbt.definition.sources import Loaders, SourceAssetFn, external_name
from rivers_dbt.definition.step import Definition, Origin
from rivers_dbt.definition.tables import table_metadata
from rivers_dbt.errors import REFRESH_MANIFEST, DbtError
from rivers_dbt.plan import plan
from rivers_dbt.plan.args import Args, words_of
from rivers_dbt.resource import IS_DBT_STEP, DbtResource, bind, settings_of
from rivers_dbt.run.destination import target_of
from rivers_dbt.run.listing import selected_ids
from rivers_dbt.run.prepare import Prepared, fingerprint_if_parsed, prepare
from rivers_dbt.run.settings import ProjectFields, Settings, absolute, absolute_profiles_dir, absolute_program

if TYPE_CHECKING:
    from rivers_dbt.lineage.graph import ColumnLineage

_SPLIT = "Use DbtProject.model_assets(), or split the models into two definitions with select= and exclude=."


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Definitions make many objects that all stay. Looking for garbage among them would double the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class SourceOptions(TypedDict, total=False):
    """The options of `rivers.Asset.external`."""

    tags: list[str] | None
    kinds: str | list[str] | None
    group: str | None
    io_handler: rs.BaseIOHandler | str
    metadata: dict[str, str]
    partitions_def: rs.PartitionsDefinition | str | None
    automation_condition: rs.AutomationCondition | None


class StepConfig(BaseModel):
    """What a run's config can say to a step of `model_assets()`."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    full_refresh: bool = False


class DbtProject(ProjectFields):
    """A dbt project. Its manifest defines the assets.

    Attributes:
        project_dir: The project's root.
        target_path: Where under that root the manifest is kept.
        profiles_dir: Where to find `profiles.yml`. None leaves the search to dbt.
        profile: A profile to use instead of the project's.
        target: A target to use instead of the profile's default.
        executable: A dbt program to run instead of the dbt-core that is installed here.
        state_path: dbt's `--state`, for `state:` selections and `--defer`. It is relative to the project.
        vars: dbt's `--vars`, for every command. Those of a command's own `--vars` win.
        env: Variables to add to dbt's environment.
        asset_def_fn: Builds the output of each model, seed and snapshot. The default is `DbtNode.output_def`.
        source_asset_fn: Names the asset or assets that load a source, or returns None. See `sources_from`.
    """

    target_path: Path = Path("target")
    asset_def_fn: Callable[[DbtNode], rs.AssetDef] | None = None
    source_asset_fn: SourceAssetFn | None = None

    _prepared: Prepared | None = PrivateAttr(default=None)
    # By the unique id of a source.
    _external_names: dict[str, str] = PrivateAttr(default_factory=dict)
    _unlinked: set[str] = PrivateAttr(default_factory=set)
    # Every definition holds this one object, and so knows what later ones add.
    _assets: dict[str, tuple[str, tuple[str, ...]]] = PrivateAttr(default_factory=dict)
    # The names of the assets so far that have partitions.
    _partitioned: set[str] = PrivateAttr(default_factory=set)

    def __init__(self, project_dir: str | Path, **fields: Any) -> None:
        super().__init__(**fields | {"project_dir": project_dir})

    @field_validator("project_dir")
    @classmethod
    def _is_a_project(cls, path: Path) -> Path:
        if not (absolute(path) / "dbt_project.yml").is_file():
            raise ValueError(f"There is no dbt_project.yml in {absolute(path)}. Pass the directory that holds it.")
        return absolute(path)

    @field_validator("profiles_dir")
    @classmethod
    def _absolute_profiles_dir(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        return path and absolute_profiles_dir(path, info.data.get("project_dir", Path()))

    @field_validator("executable")
    @classmethod
    def _absolute_program(cls, program: str | None) -> str | None:
        return absolute_program(program)

    @property
    def manifest_path(self) -> Path:
        """The manifest's file. For a project that cannot be written, `prepare` may put it in a temporary folder."""
        return (self._prepared.target_dir if self._prepared else self.project_dir / self.target_path) / "manifest.json"

    def prepare(self, *, if_stale: bool = False) -> None:
        """Run `dbt parse`, and replace the manifest in one step. Many processes may call it at once.

        Args:
            if_stale: First run `dbt deps` if packages are missing, and parse only if something has changed.

        Raises:
            DbtError: dbt cannot parse the project.
        """
        settings = settings_of(DbtResource(self), self.project_dir / self.target_path)
        prepared = prepare(settings, if_stale=if_stale)
        self._prepared = None if prepared == Prepared(settings.target_dir) else prepared

    @_without_gc()
    def assets(
        self, *, select: str = "fqn:*", exclude: str = "", selector: str = "", **options: Unpack[kit.NamedStepOptions]
    ) -> Callable[[Callable[..., Any]], rs.MultiAsset]:
        """Decorate a generator to make one step, with an output for each selected model, seed and snapshot.

        Args:
            select: dbt's `--select`.
            exclude: dbt's `--exclude`.
            selector: A name from `selectors.yml`, instead of the other two.
            options: `retry`, `gate`, and the options of `rivers.Asset.from_multi`.

        Raises:
            FileNotFoundError: There is no manifest.
            DbtError: dbt cannot evaluate the selection.
            ValueError: The selection holds no output, or the outputs' names are missing or not unique.
        """
        outputs = self._outputs(Selection(select, exclude, selector))
        defs, binder = list(outputs.defs.values()), functools.partial(bind, outputs.as_one_step())
        mapped = self._mapped_deps(defs, options)
        inside = {output.name for output in defs}
        needed = {dep.name: dep for deps in mapped.values() for dep in deps if dep.name not in inside}
        options["deps"] = [*options.get("deps", ()), *needed.values()]

        def decorate(body: Callable[..., Any]) -> rs.MultiAsset:
            if not (inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)):
                raise TypeError(
                    f"{getattr(body, '__name__', body)} must be a generator or an async generator: "
                    'write `yield from dbt.cli(["build"], context)`.'
                )
            return kit.multi_asset(body, defs, bind=binder, memory={IS_DBT_STEP: True}, how_to_split=_SPLIT, **options)

        return decorate

    @_without_gc()
    def model_assets(
        self,
        *,
        select: str = "fqn:*",
        exclude: str = "",
        selector: str = "",
        resource_key: str = "dbt",
        args: Sequence[str] = ("build",),
        **options: Unpack[kit.StepOptions],
    ) -> list[rs.MultiAsset]:
        """One step for each selected model, seed and snapshot, which also runs that node's tests.

        Steps that are ready together share one dbt command.

        Args:
            select: dbt's `--select`.
            exclude: dbt's `--exclude`.
            selector: A name from `selectors.yml`, instead of the other two.
            resource_key: The name of the `DbtResource` in the repository.
            args: The command. A selection in it narrows each run, and leaves the other models alone.
            options: As for `assets`. They apply to each step.
        """
        args = words_of(args)
        plan.check_for_steps(Args.parse(args, {}))
        outputs = self._outputs(Selection(select, exclude, selector))
        command, defs = functools.partial(_run_steps, outputs.as_separate_steps(), args), list(outputs.defs.values())
        mapped = self._mapped_deps(defs, options)
        return kit.shared_steps(
            defs,
            command,
            resource_key=resource_key,
            config=StepConfig,
            options_for=lambda name: {"deps": [*options.get("deps", ()), *mapped[name]]},
            **options,
        )

    def source_assets(
        self, *, resource: DbtResource | None = None, **options: Unpack[SourceOptions]
    ) -> list[rs.ExternalAsset]:
        """An external asset for each source that nothing loads. `dbt source freshness` observes it.

        Call it before `assets` and `model_assets`, which then give their outputs a dep on these assets.

        Args:
            resource: Runs the observations, since rivers gives an observer no resources. The default is the project's.
            options: Go to `rivers.Asset.external`.

        Raises:
            ValueError: An earlier definition reads one of these sources, and so has no dep on it.
        """
        manifest, resource = self._manifest(), resource or DbtResource(self)
        target = target_of(self._settings().args(["parse"]), self.project_dir)
        sources = [node_of(entry.props) for entry in manifest.entries.values() if entry.resource_type == "source"]
        sources = [source for source in sources if not self._loaders(source)]
        if late := sorted(self._unlinked):
            raise ValueError(
                f"Call source_assets() before assets() and model_assets(): a model reads {late[0]}, and its "
                "definition is already made without a dep on it."
            )
        tables = (node_of(entry.props) for entry in manifest.entries.values() if entry.is_table)
        taken = {(self.asset_def_fn(node).name if self.asset_def_fn else node.asset_name) or "" for node in tables}
        names = self._external_names = {source.unique_id: external_name(source, taken) for source in sources}
        kit.check_names((key, rs.AssetDef(name)) for key, name in names.items())
        if options.get("partitions_def"):
            self._partitioned.update(names.values())
        return [
            _external_asset(each, name, table_metadata(each.props, manifest, target), resource, options)
            for each, name in zip(sources, names.values(), strict=True)
        ]

    def column_lineage(self, *, run_queries: bool = False) -> "ColumnLineage":
        """Trace every column, from the project's compiled SQL and the columns that its tables have now.

        Args:
            run_queries: Also compile the models whose Jinja can run a query. Otherwise they are listed as unknown.

        Raises:
            DbtError: dbt cannot parse the project, or cannot reach the warehouse.
        """
        from rivers_dbt.lineage.project import column_lineage  # a run must not pay for this import

        return column_lineage(self._settings(), run_queries=run_queries)

    def _manifest(self) -> Manifest:
        return manifest_at(self.manifest_path, self._prepared.move if self._prepared else None)

    def _settings(self) -> Settings:
        return settings_of(DbtResource(self), self.manifest_path.parent)  # with what the environment adds

    def _outputs(self, selection: Selection) -> Outputs:
        settings, manifest = self._settings(), self._manifest()
        target, selected = (
            target_of(settings.args(["parse"]), self.project_dir),
            selected_ids(selection, manifest, settings),
        )
        asset_def_fn = self.asset_def_fn or DbtNode.output_def
        origin = Origin(fingerprint_if_parsed(settings), settings.profiles_dir, settings.profile, settings.target)
        base = Definition({}, settings.target_dir, settings.inputs, origin, assets=self._assets)
        return Outputs(manifest, base, target, selection, selected, asset_def_fn, self._source_deps)

    def _mapped_deps(self, defs: Sequence[rs.AssetDef], options: kit.StepOptions) -> dict[str, list[rs.DepDef]]:
        self._partitioned -= {output.name for output in defs}
        self._partitioned |= {each.name or "" for each in defs if each.partitions_def or options.get("partitions_def")}
        loaders = self.source_asset_fn.partitioned if isinstance(self.source_asset_fn, Loaders) else set()
        return mapped_deps(defs, self._partitioned | loaders, given=options.get("deps", ()))

    def _loaders(self, source: DbtNode) -> list[str]:
        named = meta_of(source).asset
        found = self.source_asset_fn(source) if named is None and self.source_asset_fn else named
        return [found] if isinstance(found, str) and found else list(found or ())

    def _source_deps(self, source: DbtNode) -> list[str]:
        if loaders := self._loaders(source):
            return loaders
        if source.unique_id in self._external_names:
            return [self._external_names[source.unique_id]]
        self._unlinked.add(source.unique_id)
        return []


def _run_steps(
    definition: Definition, args: Sequence[str], context: kit.Context, resource: Any
) -> Iterator[kit.Result]:
    if not isinstance(resource, DbtResource):
        raise TypeError(f"The resource of these steps is a {type(resource).__name__}, not a DbtResource.")
    if context.config and context.config.full_refresh:
        args = plan.with_full_refresh(Args.parse(args, {})).words
    yield from bind(definition, resource).cli(args, context)


def _external_asset(
    source: DbtNode, name: str, where: Mapping[str, str], resource: DbtResource, options: Mapping[str, Any]
) -> rs.ExternalAsset:
    default = source.output_def()
    fields: dict[str, Any] = {"io_handler": rs.InMemoryIOHandler(), "kinds": ["dbt"], "tags": default.tags}
    fields |= {"group": default.group, **options, "name": name}
    fields["metadata"] = {**(default.metadata or {}), **where, **options.get("metadata", {})}
    limits = source.props.get("freshness") or {}
    if not any((limits.get(key) or {}).get("count") is not None for key in ("warn_after", "error_after")):
        return rs.Asset.external(**fields)

    unique_id, selector = source.unique_id, source_pattern(source.props["fqn"])

    # rivers cannot take an Observation from a worker process. An async observer stays in the main one.
    async def observe(context: rs.AssetExecutionContext) -> rs.Observation:  # type: ignore[type-arg]
        return await _observe(resource, unique_id, selector, context)

    return rs.Asset.external(observe, **fields)


async def _observe(resource: DbtResource, unique_id: str, selector: str, context: kit.Context) -> rs.Observation:
    invocation = resource.cli(["source", "freshness", "--select", selector], context)
    try:
        await invocation.async_wait()
    except DbtError:
        if not any(result.max_loaded_at for result in invocation.results):
            raise
    for result in invocation.results:
        if result.unique_id == unique_id and result.max_loaded_at:
            metadata: dict[str, Any] = {
                "dbt/freshness": result.status,
                "dbt/max_loaded_at": result.max_loaded_at.isoformat(),
                "dbt/age": rs.MetadataValue.duration(result.age or 0.0),
            }
            return rs.Observation(metadata=metadata, data_version=result.max_loaded_at.isoformat())
    raise DbtError(f"dbt source freshness said nothing about {unique_id}. {REFRESH_MANIFEST}")
