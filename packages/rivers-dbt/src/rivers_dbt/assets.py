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
from rivers_dbt.definition.exposures import confirm_inputs, exposure_output
from rivers_dbt.definition.manifest import Manifest, manifest_at
from rivers_dbt.definition.node import DbtNode, Meta, dagster_key, meta_in, meta_of, node_of
from rivers_dbt.definition.outputs import Outputs
from rivers_dbt.definition.partition_mappings import mapped_deps
from rivers_dbt.definition.scheduling import condition_of, the_same
from rivers_dbt.definition.selection import Selection, source_pattern
from rivers_dbt.definition.sources import Loaders, SourceAssetFn, external_fields, external_name, has_limits
from rivers_dbt.definition.step import Definition, Origin
from rivers_dbt.definition.tables import table_metadata
from rivers_dbt.errors import DbtError
from rivers_dbt.plan import actions, plan
from rivers_dbt.plan.args import Args, words_of
from rivers_dbt.resource import IS_DBT_STEP, DbtResource, bind, settings_of
from rivers_dbt.run.destination import target_of
from rivers_dbt.run.listing import selected_ids
from rivers_dbt.run.observation import observation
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
    """A dbt project. Its manifest defines the assets, and a `DbtResource` inherits its settings.

    Attributes:
        project_dir: The directory with `dbt_project.yml`.
        target_path: Where in that directory the manifest is kept.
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
    _unloaded: dict[str, str] = PrivateAttr(default_factory=dict)
    # Every definition holds this one object, and so knows what later ones add.
    _assets: dict[str, tuple[str, tuple[str, ...]]] = PrivateAttr(default_factory=dict)
    # For each asset so far that has partitions, their definition.
    _partitions: dict[str, object] = PrivateAttr(default_factory=dict)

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
        defs, definition = list(outputs.defs.values()), outputs.as_one_step()
        for key in ("automation", "partitions"):
            the_same(key, ((name, getattr(meta, key)) for name, meta in outputs.metas.items()))
        options = {**options, **_from_yaml(defs[0], outputs, options)}
        mapped = self._mapped_deps(defs, options, outputs.partitions)
        binder, offers = functools.partial(bind, definition), self._offers(definition, "build")
        inside = {output.name for output in defs}
        needed = {dep.name: dep for deps in mapped.values() for dep in deps if dep.name not in inside}
        options["deps"] = [*options.get("deps", ()), *needed.values()]

        def decorate(body: Callable[..., Any]) -> rs.MultiAsset:
            if not (inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)):
                raise TypeError(
                    f"{getattr(body, '__name__', body)} must be a generator or an async generator: "
                    'write `yield from dbt.cli(["build"], context)`.'
                )
            return kit.multi_asset(
                body, defs, bind=binder, offers=offers, memory={IS_DBT_STEP: True}, how_to_split=_SPLIT, **options
            )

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
        definition, defs = outputs.as_separate_steps(), {each.name or "": each for each in outputs.defs.values()}
        mapped = self._mapped_deps(list(defs.values()), options, outputs.partitions)

        def options_for(name: str) -> kit.StepOptions:
            return {**_from_yaml(defs[name], outputs, options), "deps": [*options.get("deps", ()), *mapped[name]]}

        return kit.shared_steps(
            defs.values(),
            functools.partial(_run_steps, definition, args),
            resource_key=resource_key,
            config=StepConfig,
            options_for=options_for,
            offers=self._offers(definition, Args.parse(args, {}).command),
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
        taken = {output.name or "" for output in self._tables(manifest).values()}
        names = self._external_names = {source.unique_id: external_name(source, taken) for source in sources}
        kit.check_names((key, rs.AssetDef(name)) for key, name in names.items())
        assets = [
            _external_asset(each, name, table_metadata(each.props, manifest, target), resource, options)
            for each, name in zip(sources, names.values(), strict=True)
        ]
        self._partitions |= {asset.name: asset.partitions_def for asset in assets if asset.partitions_def}
        return assets

    def exposure_assets(self, **options: Unpack[kit.StepOptions]) -> list[rs.MultiAsset]:
        """An asset for each exposure, downstream of what it reads. Call it after the project's other definitions.

        Its step writes nothing. It fails when the exposure reads bad data, and is stale once that is rebuilt.

        Args:
            options: As for `assets`. They apply to each step.
        """
        manifest = self._manifest()
        assets = {key: [output.name or ""] for key, output in self._tables(manifest).items()}
        read = {key for props in manifest.exposures for key in props["depends_on"].get("nodes", ())}
        read |= {each.unique_id for key in read & manifest.entries.keys() for each in manifest.reads(key)}
        sources = (manifest.entries[key] for key in read if key.startswith("source."))
        assets |= {entry.unique_id: self._source_deps(node_of(entry.props)) for entry in sources}
        defs = [exposure_output(props, manifest, assets) for props in manifest.exposures]
        mapped = self._mapped_deps(defs, options, {})

        def step(output: rs.AssetDef, meta: Meta) -> rs.MultiAsset:
            own: kit.StepOptions = {**options, "deps": [*options.get("deps", ()), *mapped[output.name or ""]]}
            if meta.condition:
                own["automation_condition"] = meta.condition
            return kit.multi_asset(confirm_inputs, [output], name=output.name, **own)

        return [step(output, meta_in(props)) for output, props in zip(defs, manifest.exposures, strict=True)]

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
        outputs = Outputs(manifest, base, target, selection, selected, asset_def_fn, self._source_deps)
        outputs.note_unloaded(self._unloaded)
        return outputs

    def _tables(self, manifest: Manifest) -> dict[str, rs.AssetDef]:
        define = self.asset_def_fn or DbtNode.output_def
        return {key: define(node_of(entry.props)) for key, entry in manifest.entries.items() if entry.is_table}

    def _mapped_deps(
        self, defs: Sequence[rs.AssetDef], options: kit.StepOptions, of_tables: Mapping[str, object]
    ) -> dict[str, list[rs.DepDef]]:
        defined = {each.name or "": each.partitions_def or options.get("partitions_def") for each in defs}
        known = {**of_tables, **self._partitions, **defined}
        self._partitions = {name: partitions for name, partitions in known.items() if partitions}
        loaders = self.source_asset_fn.partitions if isinstance(self.source_asset_fn, Loaders) else {}
        return mapped_deps(defs, loaders | self._partitions, given=options.get("deps", ()))

    def _offers(self, definition: Definition, command: str) -> Callable[[str], list[kit.Action]]:
        return functools.partial(actions.offers, definition, set(self._partitions), command)

    def _loaders(self, source: DbtNode) -> list[str]:
        named = meta_of(source).asset
        found = self.source_asset_fn(source) if named is None and self.source_asset_fn else named
        return [found] if isinstance(found, str) and found else list(found or ())

    def _source_deps(self, source: DbtNode) -> list[str]:
        if loaders := self._loaders(source):
            return loaders
        is_open, external = meta_of(source).asset is None, self._external_names.get(source.unique_id)
        if key := is_open and not external and dagster_key(source):
            return [key]
        if is_open:
            self._unloaded[source.unique_id] = f"{source.props['source_name']}.{source.name}"
        if external:
            return [external]
        self._unlinked.add(source.unique_id)
        return []


def _from_yaml(output: rs.AssetDef, outputs: Outputs, given: kit.StepOptions) -> kit.StepOptions:
    """What a model's YAML says wins over the options of a whole definition."""
    meta, options = outputs.metas[output.name or ""], kit.StepOptions()
    if meta.automation:
        has_windows = bool(output.partitions_def or given.get("partitions_def"))
        options["automation_condition"] = condition_of(meta.automation, has_windows=has_windows)
    if meta.partitions:
        options["partitions_def"] = output.partitions_def
    return options


def _run_steps(
    definition: Definition, args: Sequence[str], context: kit.Context, resource: Any
) -> Iterator[kit.Result]:
    if not isinstance(resource, DbtResource):
        raise TypeError(f"The resource of these steps is a {type(resource).__name__}, not a DbtResource.")
    if context.config and context.config.full_refresh:
        if context.partition:
            raise DbtError(
                "A full refresh in one partition would leave the table with that partition's rows alone. Take "
                "full_refresh out of the run's config. To start again, drop the table and backfill it."
            )
        args = plan.with_full_refresh(Args.parse(args, {})).words
    yield from bind(definition, resource).cli(args, context)


def _external_asset(
    source: DbtNode, name: str, where: Mapping[str, str], resource: DbtResource, options: Mapping[str, Any]
) -> rs.ExternalAsset:
    fields = external_fields(source, name, where, options)
    if not has_limits(source.props):
        return rs.Asset.external(**fields)

    unique_id, selector = source.unique_id, source_pattern(source.props["fqn"])

    # rivers cannot take an Observation from a worker process. An async observer stays in the main one.
    async def observe(context: rs.AssetExecutionContext) -> rs.Observation:  # type: ignore[type-arg]
        return await observation(resource.cli(["source", "freshness", "--select", selector], context), unique_id)

    return rs.Asset.external(observe, **fields)
