"""What `check()` tries. It reads no resource, and writes nothing to the destination."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from dlt import Pipeline, Schema

import rivers_integration_kit as kit
from rivers_dlt.compat import internals, secrets
from rivers_dlt.definition import sources
from rivers_dlt.definition.tables import Target
from rivers_dlt.errors import reason_of


def check(
    source: sources.Source, pipeline: Pipeline, schema: Schema, known_secrets: Iterable[str]
) -> list[kit.Finding]:
    masker = kit.Masker()
    masker.add(*known_secrets)
    probes = (
        ("dlt source", functools.partial(_source, source, pipeline), "Give the source's function its settings."),
        ("dlt destination", functools.partial(_destination, pipeline, schema, masker), "Check its credentials."),
    )
    with secrets.masked(masker):
        return [_finding(subject, probe, fix, masker) for subject, probe, fix in probes]


def _finding(subject: str, probe: Callable[[], str], fix: str, masker: kit.Masker) -> kit.Finding:
    try:
        return kit.Finding(subject, True, masker.mask(probe()))
    except Exception as error:
        return kit.Finding(subject, False, masker.mask(reason_of(error)), fix)


def _source(source: sources.Source, pipeline: Pipeline) -> str:
    made = sources.build(source, pipeline)
    return f"{made.name} has {len(made.selected_resources)} selected resources"


def _destination(pipeline: Pipeline, schema: Schema, masker: kit.Masker) -> str:
    if pipeline.destination is None:
        raise ValueError(f"{pipeline.pipeline_name} has no destination. Give dlt.pipeline() one.")
    target = Target.declared(pipeline, schema)
    if target.file and not os.path.exists(target.file):  # connecting would create it
        if not os.access(Path(target.file).parent, os.W_OK):
            raise OSError(f"{target.file} cannot be created: its folder is missing, or not writable.")
        return f"{target.file} will be created"
    client = internals.client_of(pipeline, target.schema)
    masker.add(*secrets.secrets_of(client.config.credentials))
    with target.reading(None), client:
        state = "exists" if client.is_storage_initialized() else "will be created"
    return f"{pipeline.destination.destination_name} answers, and the dataset {target.dataset} {state}"
