"""Masks the metadata of results."""

import json
from collections.abc import Mapping
from typing import Any

import rivers as rs

from rivers_integration_kit.secrets.masker import Masker

Result = rs.Materialization | rs.Observation
RESULTS = (rs.Materialization, rs.Observation, rs.Output)
EDITED = "written, but by code that was edited after the definitions loaded. Reload them, and materialize again."


def replaced(result: Any, **changes: Any) -> Any:
    """A copy of a result, whose fields are read-only."""
    names = ("output_name", "value", "metadata", "data_version", "tags")
    return type(result)(**{name: getattr(result, name) for name in names if hasattr(result, name)} | changes)


def of_edited_code(output: str, metadata: Mapping[str, Any]) -> rs.Observation:
    """rivers would record a materialization under the loaded code's version. With no data version, it is missing."""
    return rs.Observation(output_name=output, metadata={**metadata, "reason": EDITED})


def masked(metadata: Mapping[str, Any], masker: Masker) -> dict[str, Any]:
    return {key: _masked_value(value, masker) for key, value in metadata.items()}


def _masked_value(value: Any, masker: Masker) -> Any:
    kinds = rs.MetadataValue
    if isinstance(value, kinds.Duration):
        return kinds.duration(round(value.value, 3))  # the web UI shows every digit
    if isinstance(value, kinds.Json):
        try:
            return kinds.json(json.dumps(masker.mask_all(json.loads(value.value))))
        except ValueError:  # rivers takes any text
            return kinds.json(masker.mask(value.value))
    if isinstance(value, Mapping | list | tuple):
        return kinds.json(json.dumps(masker.mask_all(value), default=lambda other: masker.mask(str(other))))
    if isinstance(value, kinds.List):
        return kinds.list_([_masked_value(item, masker) for item in value.values])
    if isinstance(value, kinds.Sql):
        return kinds.sql(masker.mask(value.query), value.dialect)
    if isinstance(value, kinds.CodeBlock):
        return kinds.code_block(masker.mask(value.code), value.language)
    for kind, make in (
        (kinds.Text, kinds.text),
        (kinds.Url, kinds.url),
        (kinds.Path, kinds.path),
        (kinds.Markdown, kinds.md),
    ):
        if isinstance(value, kind):
            return make(masker.mask(value.value))
    return masker.mask(value) if isinstance(value, str) else value
