"""A dlt source as a multi-asset."""

import contextlib
import inspect
from collections.abc import Callable, Generator, Iterator
from typing import Any

import rivers as rs
from dlt import Pipeline
from dlt.common.configuration.exceptions import ConfigFieldMissingException
from dlt.extract import DltResource

import rivers_integration_kit as kit
from rivers_dlt.compat import internals, memos, pickling
from rivers_dlt.definition import sources
from rivers_dlt.definition.outputs import AssetDefFn, define, output_def
from rivers_dlt.definition.tables import Target
from rivers_dlt.errors import DltError
from rivers_dlt.run import secrets
from rivers_dlt.run.progress import Progress
from rivers_dlt.run.run import Result, Run

_HOW_TO_SPLIT = "Split the source with with_resources(), and give each part a DltSourceAssets."


class DltSourceAssets(pickling.Portable):
    """One output for each selected resource of a dlt source.

    Args:
        source: A function that makes the source, a source, a resource, or a list of resources. A function is called
            here, and again for each run.
        asset_def_fn: Makes a resource's output. The default is `output_def`.
        pipeline: The pipeline that will load it. With it, each output says which dataset its table is in. The default
            is the pipeline that the step's body refers to, if it is made outside the body.

    Attributes:
        source: The source that the outputs were defined from.
        resources: Each output's resource, by the output's name.
        output_defs: The outputs.
    """

    def __init__(
        self, source: sources.Source, asset_def_fn: AssetDefFn | None = None, *, pipeline: Pipeline | None = None
    ) -> None:
        if pipeline is not None:
            _check_is_pipeline(pipeline)
        if isinstance(asset_def_fn, Pipeline):
            raise TypeError("The second argument is asset_def_fn. Pass the pipeline by name, as pipeline=.")
        try:
            self.source = sources.build(source)
        except ConfigFieldMissingException as error:
            error.add_note(
                "The source's function is called when the assets are defined, to list its resources. To need a value "
                "only when the step runs, make it an argument of the resource that uses it."
            )
            raise
        self._given, self._asset_def_fn, self._has_pipeline = source, asset_def_fn or output_def, pipeline is not None
        self._secrets = secrets.resolved_so_far()
        outputs = define(self.source, self._asset_def_fn, pipeline)
        self.output_defs = list(outputs.values())
        self._outputs = {name: output.name or "" for name, output in outputs.items()}
        self.resources: dict[str, DltResource] = {
            output: self.source.resources[name] for name, output in self._outputs.items()
        }

    def assets(self, **options: Any) -> Callable[[Callable[..., Any]], rs.MultiAsset]:
        """A decorator that makes a step of a body which calls `load`.

        Args:
            options: `gate`, `retry`, and the arguments of `rivers.Asset.from_multi`.
        """

        def decorate(body: Callable[..., Any]) -> rs.MultiAsset:
            outputs = self.output_defs
            if not self._has_pipeline and (pipeline := _pipeline_of(body)):
                outputs = list(define(self.source, self._asset_def_fn, pipeline).values())
            return kit.multi_asset(pickling.portable(body), outputs, how_to_split=_HOW_TO_SPLIT, **options)

        return decorate

    def load(
        self, context: kit.Context, pipeline: Pipeline, source: sources.Source | None = None, **options: Any
    ) -> kit.Iteration[Result]:
        """Load the run's selected resources. Iterate with `for` or `async for`, and yield each result.

        Args:
            context: The step's context.
            pipeline: The pipeline to run.
            source: Read in place of the defined source, for example with other arguments. Resources match by name.
            options: Arguments of `pipeline.run`.

        Raises:
            DltError: After the results of the outputs that were loaded, if any other was not.
        """
        _check_is_pipeline(pipeline)
        inspect.signature(pipeline.run).bind(None, **options)
        self._secrets |= secrets.resolved_so_far()  # here, because `async for` runs the rest in another thread
        return kit.Iteration(self._load(context, pipeline, source, options))

    def _load(
        self, context: kit.Context, pipeline: Pipeline, source: sources.Source | None, options: dict[str, Any]
    ) -> Generator[Result, None, None]:
        selected = [output for output in context.output_selection if output in self.resources]
        if not selected:
            return
        title = f"The dlt pipeline {pipeline.pipeline_name} failed"
        with kit.Ledger(context, selected, title=title, error=DltError) as ledger:
            ledger.masker.add(*self._secrets)
            results: list[Result] = []
            try:
                with _prepared(pipeline, ledger, options) as progress:
                    target = Target.declared(pipeline, self.source.schema)
                    run = Run(context, ledger, self._outputs, pipeline, target, progress, results)
                    if run.catch_up() and ledger.pending:
                        made = sources.build(self._given if source is None else source, pipeline)
                        run.load(made, options, is_made_for_run=source is not None)
            except (Exception, KeyboardInterrupt):
                yield from results
                raise
            yield from results


@contextlib.contextmanager
def _prepared(pipeline: Pipeline, ledger: kit.Ledger, options: dict[str, Any]) -> Iterator[Progress]:
    memos.install()
    progress = Progress(pipeline.collector, ledger.log)
    with (
        secrets.masked(ledger.masker),
        # Runs of one pipeline share a folder, where each would take the other's packages for its own.
        kit.locked(tables=[f"the dlt pipeline in {pipeline.working_dir}"], log=ledger.log),
        internals.patched(pipeline, "collector", progress),
        internals.in_step_with_its_folder(pipeline),
    ):
        internals.point(pipeline, options)
        if pipeline.destination is None:
            raise ValueError(f"{pipeline.pipeline_name} has no destination. Give dlt.pipeline() one.")
        with internals.with_own_destination(pipeline):
            yield progress


def _check_is_pipeline(pipeline: object) -> None:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"pipeline must come from dlt.pipeline(), but its type is {type(pipeline).__name__}.")


def _pipeline_of(body: Callable[..., Any]) -> Pipeline | None:
    with contextlib.suppress(TypeError, ValueError):  # not a plain function, or it uses a variable that is set later
        names = inspect.getclosurevars(inspect.unwrap(body))
        found = {value for value in (*names.nonlocals.values(), *names.globals.values()) if isinstance(value, Pipeline)}
        return found.pop() if len(found) == 1 else None
    return None
