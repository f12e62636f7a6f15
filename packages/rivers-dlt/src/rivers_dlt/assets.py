"""A dlt source as one step, or as a step for each resource."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Unpack

import rivers as rs
from dlt import Pipeline
from dlt.common.configuration.exceptions import ConfigFieldMissingException
from dlt.extract import DltResource, DltSource

import rivers_integration_kit as kit
from rivers_dlt.compat import pickling, secrets
from rivers_dlt.definition import sources
from rivers_dlt.definition.outputs import AssetDefFn, define, output_def
from rivers_dlt.definition.tables import Target, table_name
from rivers_dlt.resource import FULL_REFRESH, Load, RunOptions
from rivers_dlt.run import probes

_HOW_TO_SPLIT = "Use resource_assets(), or split the source with with_resources() and give each part a DltSourceAssets."
_PLACE = "dlt/place"
# For `doctor`. dlt has no resource through which it could find the connections.
_PIPELINES: "weakref.WeakKeyDictionary[DltSourceAssets, Pipeline]" = weakref.WeakKeyDictionary()


class DltSourceAssets(pickling.Portable):
    """One output for each selected resource of a dlt source.

    Args:
        source: A function that makes the source, a source, a resource, or a list of resources. A function is called
            here, and again for each run. It takes no arguments.
        asset_def_fn: Makes a resource's output. The default is `output_def`.
        pipeline: The pipeline that will load it. With it, each output says which dataset its table is in. The default
            is the pipeline that the step's body refers to, if it is made outside the body.
        timeout: Seconds after which a load is stopped, at its next row. It cannot interrupt a resource that waits for
            its source, nor dlt's load step.

    Attributes:
        output_defs: The outputs.
    """

    def __init__(
        self,
        source: sources.Source,
        asset_def_fn: AssetDefFn | None = None,
        *,
        pipeline: Pipeline | None = None,
        timeout: float | None = None,
    ) -> None:
        if pipeline is not None:
            _check_is_pipeline(pipeline)
        if isinstance(asset_def_fn, Pipeline):
            raise TypeError("The second argument is asset_def_fn. Pass the pipeline by name, as pipeline=.")
        self._given, self._asset_def_fn, self._pipeline = source, asset_def_fn or output_def, pipeline
        self._timeout = _checked(timeout)
        try:
            self._schema = self.source.schema
        except ConfigFieldMissingException as error:
            error.add_note(
                "The source's function is called when the assets are defined, to list its resources. To need a value "
                "only when the step runs, make it an argument of the resource that uses it."
            )
            raise
        self._secrets = secrets.resolved_so_far()
        target = Target.declared(pipeline, self._schema)
        outputs = define(self.source, self._asset_def_fn, target)
        self.output_defs = list(outputs.values())
        self._outputs = {name: output.name or "" for name, output in outputs.items()}
        self._place = target.place if pipeline else None
        if pipeline:
            _PIPELINES[self] = pipeline

    @functools.cached_property
    def source(self) -> DltSource:
        """The source that the outputs were defined from."""
        return sources.build(self._given)

    @property
    def resources(self) -> dict[str, DltResource]:
        """Each output's resource, by the output's name."""
        return {output: self.source.resources[name] for name, output in self._outputs.items()}

    def __getstate__(self) -> dict[str, Any]:
        # A worker makes its own source. This one may hold a connection or a session, which cannot be pickled.
        return {name: value for name, value in vars(self).items() if name != "source"}

    def assets(self, **options: Unpack[kit.NamedStepOptions]) -> Callable[[Callable[..., Any]], rs.MultiAsset]:
        """A decorator that makes one step of a body which calls `load`."""

        def decorate(body: Callable[..., Any]) -> rs.MultiAsset:
            outputs, memory = self.output_defs, {}
            if self._pipeline is None and (pipeline := _pipeline_of(body)):
                _PIPELINES[self] = pipeline
                target = Target.declared(pipeline, self._schema)
                outputs, memory = list(define(self.source, self._asset_def_fn, target).values()), {_PLACE: target.place}
            step = pickling.portable(body)
            return kit.multi_asset(
                step, outputs, memory=memory, how_to_split=_HOW_TO_SPLIT, offers=[FULL_REFRESH], **options
            )

        return decorate

    def resource_assets(
        self, *, run_options: RunOptions | None = None, **options: Unpack[kit.StepOptions]
    ) -> list[rs.MultiAsset]:
        """A step for each resource, with no body to write. Steps that are ready together share one load.

        A resource's step also has its transformers, and the other resources that write its table.

        Args:
            run_options: Arguments of `pipeline.run`.
            options: For each step.
        """
        if (pipeline := self._pipeline) is None:
            raise ValueError("resource_assets() needs the pipeline. Pass it to DltSourceAssets, as pipeline=.")
        run_options = _checked_options(pipeline, run_options or {})
        target = Target.declared(pipeline, self._schema)
        resources = {name: self.source.resources[name] for name in self._outputs}
        tables = {name: table_name(resource, target.schema) for name, resource in resources.items()}
        outputs = define(self.source, self._asset_def_fn, target, links=False)
        steps = [
            [outputs[name] for name in sorted(family, key=lambda name: len(sources.lineage(resources[name])))]
            for family in sources.families(resources, tables)
        ]
        return kit.shared_steps(
            steps,
            lambda context, _: self.load(context, pipeline, **run_options),
            resource_key=None,
            offers=[FULL_REFRESH],
            **options,
        )

    def load(
        self,
        context: kit.Context,
        pipeline: Pipeline,
        source: sources.Source | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[RunOptions],
    ) -> kit.Iteration[kit.Result]:
        """Load the run's selected resources. Iterate with `for` or `async for`, and yield each result.

        Args:
            context: The step's context.
            pipeline: The pipeline to run.
            source: Read in place of the defined source, for example with other arguments. Resources match by name.
            timeout: In place of the one that this object was given.
            options: Arguments of `pipeline.run`.

        Raises:
            DltError: After the results of the outputs that were loaded, if any other was not.
        """
        _check_is_pipeline(pipeline)
        self._secrets |= secrets.resolved_so_far()  # here, because `async for` runs the rest in another thread
        load = Load(
            pipeline,
            self._given if source is None else source,
            is_made_for_run=source is not None,
            outputs=self._outputs,
            schema=self._schema,
            place=self._place or (kit.memory_of(context) or {}).get(_PLACE),
            known_secrets=frozenset(self._secrets),
            timeout=_checked(timeout) or self._timeout,
            options=_checked_options(pipeline, options),
        )
        return kit.Iteration(load.results(context))

    def check(self, pipeline: Pipeline | None = None) -> list[kit.Finding]:
        """Whether the source can be made, and the destination answers. It reads no resource, and writes nothing.

        Args:
            pipeline: In place of the one that this object was given.
        """
        if (pipeline := pipeline or self._pipeline) is None:
            raise ValueError("check() needs the pipeline. Pass it here, or to DltSourceAssets as pipeline=.")
        _check_is_pipeline(pipeline)
        return probes.check(self._given, pipeline, self._schema, self._secrets)


def doctor_definitions(outputs: Mapping[str, Mapping[str, str]], resources: Mapping[str, Any]) -> Iterator[kit.Finding]:
    """For `doctor --definitions`: `check()` each `DltSourceAssets` whose pipeline is known."""
    for assets, pipeline in list(_PIPELINES.items()):
        yield from assets.check(pipeline)


def _check_is_pipeline(pipeline: object) -> None:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"pipeline must come from dlt.pipeline(), but its type is {type(pipeline).__name__}.")


def _checked(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")
    return timeout


def _checked_options(pipeline: Pipeline, options: RunOptions) -> RunOptions:
    inspect.signature(pipeline.run).bind(None, **options)
    return options


def _pipeline_of(body: Callable[..., Any]) -> Pipeline | None:
    with contextlib.suppress(TypeError, ValueError):  # not a plain function, or it uses a variable that is set later
        names = inspect.getclosurevars(inspect.unwrap(body))
        found = {value for value in (*names.nonlocals.values(), *names.globals.values()) if isinstance(value, Pipeline)}
        return found.pop() if len(found) == 1 else None
    return None
