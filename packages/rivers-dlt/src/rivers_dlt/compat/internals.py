"""Access to dlt's private attributes. `isolation`, `memos`, `pickling` and `windows` also lean on how it is built."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dlt import Pipeline, Schema
from dlt.common.configuration.container import Container
from dlt.common.destination import DestinationCapabilitiesContext
from dlt.common.destination.client import WithStateSync
from dlt.common.exceptions import ResourceNameNotAvailable
from dlt.common.pipeline import StateInjectableContext
from dlt.common.storages import LoadPackageInfo, PackageStorage
from dlt.extract import DltResource, DltSource
from dlt.extract.extract import Extract
from dlt.extract.state import get_current_pipe_name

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


def hints_of(resource: DltResource) -> Mapping[str, Any]:
    return resource._hints or {}


def on_each_item(source: DltSource, notify: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Tell which resource made each item, just before dlt writes it. dlt itself counts only by table."""
    lookup = source.resources.with_pipe

    def with_pipe(pipe: Any) -> DltResource:
        notify(pipe.name)
        return lookup(pipe)

    return patched(source.resources, "with_pipe", with_pipe)


def extracted_by(
    pipeline: Pipeline, source: DltSource, loop: Callable[..., None]
) -> contextlib.AbstractContextManager[None]:
    """Have `loop` fill the source's package, in place of `Extract._extract_single_source`."""
    extract_source = pipeline._extract_source

    def extract(step: Extract, given: DltSource, *arguments: Any, **keywords: Any) -> str:
        if given is not source:  # the pipeline's state
            return extract_source(step, given, *arguments, **keywords)
        with patched(step, "_extract_single_source", functools.partial(loop, step)):
            return extract_source(step, given, *arguments, **keywords)

    return patched(pipeline, "_extract_source", extract)


def jobs_folder(step: Extract, load_id: str) -> Path:
    packages = step.extract_storage.new_packages
    return Path(packages.storage.make_full_path(packages.get_job_state_folder_path(load_id, "new_jobs")))


@contextlib.contextmanager
def users_of_source_state(source: str) -> Iterator[set[str]]:
    """During an extraction, collect the resources that use the part of the state which is no one resource's."""
    users: set[str] = set()

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*arguments: Any, **keywords: Any) -> Any:
            if arguments[1:2] != ("resources",):
                with contextlib.suppress(ResourceNameNotAvailable):
                    users.add(get_current_pipe_name())
            return method(*arguments, **keywords)

        return noted

    methods = ("__getitem__", "__setitem__", "__delitem__", "get", "setdefault", "pop", "update", "clear")
    states = Container()[StateInjectableContext].state["sources"]
    state = states[source]
    states[source] = type("State", (dict,), {name: noting(getattr(dict, name)) for name in methods})(state)
    try:
        yield users
    finally:
        state.clear()
        state.update(states[source])
        states[source] = state


def point(pipeline: Pipeline, options: dict[str, Any]) -> None:
    """Apply, and take out, those arguments of `run` that say where to load."""
    pipeline.activate()
    pipeline._set_destinations(
        options.pop("destination", None),
        destination_credentials=options.pop("credentials", None),
        staging=options.pop("staging", None),
    )
    pipeline._set_dataset_name(options.pop("dataset_name", None))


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
        pipeline._schema_storage.live_schemas.clear()
        adopt_all_but_dataset(pipeline.state)
        yield


def has_begun(package: LoadPackageInfo) -> bool:
    """Whether the destination was prepared for the package, which empties the tables that it replaces."""
    return Path(package.package_path, PackageStorage.APPLIED_SCHEMA_UPDATES_FILE_NAME).exists()


def load_that_stored_state(pipeline: Pipeline) -> str | None:
    """The id of the last load that left this pipeline's state in the destination."""
    with pipeline.destination_client() as client:
        stored = client.get_stored_state(pipeline.pipeline_name) if isinstance(client, WithStateSync) else None
    return stored._dlt_load_id if stored else None
