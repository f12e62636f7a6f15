"""Access to dlt's private attributes."""

import contextlib
import copy
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from dlt import Pipeline, Schema
from dlt.common.configuration.container import Container
from dlt.common.configuration.resolve import inject_section
from dlt.common.configuration.specs.config_section_context import ConfigSectionContext
from dlt.common.destination import DestinationCapabilitiesContext
from dlt.common.destination.client import StateInfo, WithStateSync
from dlt.common.schema.utils import group_tables_by_resource
from dlt.common.storages import LoadPackageInfo, PackageStorage
from dlt.common.storages.load_package import LoadPackageStateInjectableContext
from dlt.extract import DltResource, DltSource
from dlt.extract.extract import Extract
from dlt.extract.incremental import Incremental, IncrementalResourceWrapper
from dlt.extract.items_transform import ItemTransform

from rivers_dlt.compat.versions import is_tested

_ABSENT = object()


@contextlib.contextmanager
def patched(target: object, name: str, value: object) -> Iterator[None]:
    """Give one object an attribute for the length of the block."""
    before = vars(target).get(name, _ABSENT)
    vars(target)[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            del vars(target)[name]
        else:
            vars(target)[name] = before


def parent_of(resource: DltResource) -> DltResource | None:
    parent = resource._parent
    return parent if parent is not None and not parent._pipe.is_empty else None


def producer_of(resource: DltResource) -> Any:
    """The function, iterator or list that the resource was made from."""
    return resource._pipe.gen


def set_producer(resource: DltResource, producer: Any) -> None:
    resource._pipe.replace_gen(producer)


def has_steps(resource: DltResource) -> bool:
    """Whether its items pass through a map, a filter, a cursor, a limit or a validator."""
    return len(resource._pipe) > 1


def functions_of(resource: DltResource) -> list[Any]:
    """What makes the resource's items, and the maps and filters that they pass through."""
    return [
        getattr(step, "_f", None) or getattr(step, "_f_meta", None) if isinstance(step, ItemTransform) else step
        for step in resource._pipe.steps
        if not isinstance(step, list | tuple)  # rows
    ]


def is_concurrent(resource: DltResource) -> bool:
    """Whether it is async or parallelized, and so waits for its source beside other resources."""
    producer = producer_of(resource)
    while producer is not None:
        code = getattr(producer, "__code__", None) or getattr(producer, "gi_code", None)
        if inspect.isasyncgenfunction(producer) or (code and code.co_qualname.startswith("wrap_parallel_iterator")):
            return True
        producer = getattr(producer, "__wrapped__", None)
    return False


def cursor_of(resource: DltResource) -> Any:
    """The resource's cursor. One that is an argument of its function is there only once that has been called."""
    step = resource.incremental
    return step.incremental if isinstance(step, IncrementalResourceWrapper) else step


def takes_cursor(resource: DltResource) -> bool:
    """Whether it will have a cursor, as far as that shows before its function is called."""
    producer = producer_of(resource)
    given = dict(resource.explicit_args or {}) if resource.args_bound else {}
    parameters = inspect.signature(producer).parameters if callable(producer) else {}
    values = [cursor_of(resource), *given.values(), *(p.default for name, p in parameters.items() if name not in given)]
    return any(isinstance(value, Incremental) for value in values)


def spare_tables(schema: Schema, resources: Collection[str]) -> set[str]:
    """During an extraction with `refresh="drop_data"`, keep dlt from emptying the tables of these. Gives those."""
    chains = group_tables_by_resource(schema.tables)
    spared = {str(table["name"]) for name in resources for table in chains.get(name, ())}
    state = Container()[LoadPackageStateInjectableContext].state
    if spared and "truncated_tables" in state:
        state["truncated_tables"] = [table for table in state["truncated_tables"] if table["name"] not in spared]
    return spared


def hints_of(resource: DltResource) -> Mapping[str, Any]:
    return resource._hints or {}


def on_each_item(source: DltSource, notify: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Tell which resource made each item, just before dlt writes it. dlt itself counts only by table."""
    lookup = source.resources.with_pipe

    def with_pipe(pipe: Any) -> DltResource:
        notify(pipe.name)
        return lookup(pipe)

    return patched(source.resources, "with_pipe", with_pipe)


def in_turns(
    pipeline: Pipeline, source: DltSource, turns: int
) -> contextlib.AbstractContextManager[Sequence[DltSource]]:
    """What to pass to `pipeline.extract`, so that it reads the source several times into one package.

    That is a list of the source's copies, for each of which dlt loads, copies and saves the whole schema. A tested
    version is asked to repeat only the reading.
    """
    return _repeating(pipeline, source, turns) if is_tested() else contextlib.nullcontext(_copies(source, turns))


def _copies(source: DltSource, turns: int) -> list[DltSource]:
    copies = [copy.copy(source) for _ in range(turns)]
    for each in copies:
        each.schema = source.schema.clone()
    return copies


@contextlib.contextmanager
def _repeating(pipeline: Pipeline, source: DltSource, turns: int) -> Iterator[list[DltSource]]:
    extract_source = pipeline._extract_source

    def extract(step: Extract, given: DltSource, *arguments: Any, **keywords: Any) -> str:
        read = step._extract_single_source

        def repeat(*arguments: Any, **keywords: Any) -> None:
            for _ in range(turns if given is source else 1):  # the other source is the pipeline's state
                read(*arguments, **keywords)

        with patched(step, "_extract_single_source", repeat):
            return extract_source(step, given, *arguments, **keywords)

    with patched(pipeline, "_extract_source", extract):
        yield [source]


def jobs_folder() -> Path:
    """During an extraction, where the package's files are."""
    package = Container()[LoadPackageStateInjectableContext]
    folder = package.storage.get_job_state_folder_path(package.load_id, "new_jobs")
    return Path(package.storage.storage.make_full_path(folder))


def job_files() -> set[str]:
    """The names of the files in `jobs_folder`."""
    return {entry.name for entry in os.scandir(jobs_folder()) if entry.is_file()}


def placeholders() -> dict[str, Any]:
    """During an extraction, the values for each table's merge. Since dlt 1.34, the package keeps them."""
    state: Any = Container()[LoadPackageStateInjectableContext].state
    return cast(dict[str, Any], state.setdefault("placeholders", {}))


def client_of(pipeline: Pipeline, schema: Schema) -> Any:
    """`pipeline.destination_client`, for a schema that the pipeline may not know yet."""
    with inject_section(ConfigSectionContext(pipeline_name=pipeline.pipeline_name)):
        return pipeline._get_destination_clients(schema)[0]


def with_schema(client: Any, schema: Schema) -> contextlib.AbstractContextManager[None]:
    """Have a destination's client work with another schema, in the same dataset."""
    schema._bump_version()  # it refuses one with changes that have no version
    return patched(client, "schema", schema)


def point(pipeline: Pipeline, options: Mapping[str, Any]) -> None:
    """Apply those arguments of `run` that say where to load."""
    pipeline.activate()
    pipeline._set_destinations(
        options.get("destination"),
        destination_credentials=options.get("credentials"),
        staging=options.get("staging"),
    )
    pipeline._set_dataset_name(options.get("dataset_name"))


def with_own_destination(pipeline: Pipeline) -> contextlib.AbstractContextManager[None]:
    """Give the pipeline a copy of its destination, which others may share, and let that remember its capabilities.

    dlt asks for them some twenty times in a run, and each time resolves the whole configuration.
    """
    destination = copy.copy(pipeline.destination)
    ask = destination.capabilities
    known: dict[tuple[type, str], DestinationCapabilitiesContext] = {}

    def capabilities(config: Any = None, naming: Any = None) -> DestinationCapabilitiesContext:
        if config is not None:
            return ask(config, naming)
        key = (type(naming), repr(destination.caps_params))
        if key not in known:
            known[key] = ask(None, naming)
        return known[key].copy()

    if is_tested():
        vars(destination)["capabilities"] = capabilities
    return patched(pipeline, "_destination", destination)


def dataset_of(config: Any, dataset: str, default_schema: str | None, schema: Schema) -> str:
    """The dataset's name in the destination."""
    return str(config._bind_dataset_name(dataset, default_schema).normalize_dataset_name(schema))


def arguments_of(pipeline: Pipeline) -> dict[str, Any]:
    """What `dlt.pipeline` needs to make this pipeline again, but for the dataset."""
    schemas = pipeline._schema_storage_config
    same = ("pipeline_name", "pipelines_dir", "pipeline_salt", "destination", "staging", "dev_mode", "refresh")
    return {name: getattr(pipeline, name) for name in same} | {
        "import_schema_path": schemas.import_schema_path,
        "export_schema_path": schemas.export_schema_path,
        "progress": pipeline.collector,
    }


@contextlib.contextmanager
def in_step_with_its_folder(pipeline: Pipeline) -> Iterator[None]:
    """Forget what the object remembers of its folder, where another process may have run since.

    dlt reads the dataset's name from that folder at every stage, and any `dlt.pipeline()` call of the same name
    writes it there. So the name is held for the block.
    """
    adopt = pipeline._state_to_props

    def adopt_all_but_dataset(state: Any) -> None:
        state["dataset_name"] = pipeline.dataset_name
        adopt(state)

    with patched(pipeline, "_state_to_props", adopt_all_but_dataset):
        reread_folder(pipeline)
        yield


def reread_folder(pipeline: Pipeline) -> None:
    forget_schemas(pipeline)
    pipeline._state_to_props(pipeline.state)


def forget_schemas(pipeline: Pipeline) -> None:
    """dlt keeps in memory what a failed extraction did to a schema."""
    pipeline._schema_storage.live_schemas.clear()


def with_capabilities(pipeline: Pipeline, **defaults: Any) -> contextlib.AbstractContextManager[None]:
    """Change, for the block, those capabilities of the destination that the user has not set."""
    return patched(pipeline.destination, "caps_params", defaults | pipeline.destination.caps_params)


def has_begun(package: LoadPackageInfo) -> bool:
    """Whether the destination was prepared for the package, which empties the tables that it replaces."""
    return Path(package.package_path, PackageStorage.APPLIED_SCHEMA_UPDATES_FILE_NAME).exists()


def load_that_stored_state(pipeline: Pipeline) -> str | None:
    """The id of the last load that left this pipeline's state in the destination."""
    with pipeline.destination_client() as client:
        stored = client.get_stored_state(pipeline.pipeline_name) if isinstance(client, WithStateSync) else None
    return load_of(stored) if stored else None


def load_of(stored: StateInfo) -> str | None:
    return stored._dlt_load_id
