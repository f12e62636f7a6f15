"""Asks dbt which nodes a selection holds, and remembers the answer in the target directory."""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.definition.project_files import read_yaml
from rivers_dbt.definition.selection import Selection
from rivers_dbt.plan import plan
from rivers_dbt.plan.args import Args
from rivers_dbt.run.cache_dir import cache_dir
from rivers_dbt.run.command import Command
from rivers_dbt.run.queries import query
from rivers_dbt.run.settings import Settings
from rivers_dbt.run.transcript import LOG

_CACHE = "rivers-selections.json"
_FORMAT = 1
# The answer then depends on another run's files, or on whatever the Jinja reads.
_UNSTEADY = re.compile(r"\b(state|result|source_status)\b|\{[{%]")
_FLAGS = ("--indirect-selection", "--resource-types", "--exclude-resource-types")
_KEPT_RUNS = 16

_by_parse_key: dict[str, frozenset[str]] = {}


def selected_ids(selection: Selection, manifest: Manifest, settings: Settings) -> frozenset[str]:
    """The unique ids that `dbt ls` gives for the selection, tests included."""
    if selection == Selection():
        return frozenset(manifest.entries)
    selectors = settings.project_dir / "selectors.yml"
    rules = selectors.read_bytes().decode(errors="replace") if selectors.exists() else ""
    key = " ".join(selection.words())
    if _UNSTEADY.search(key + (rules if selection.selector else "")):
        return frozenset(_list(selection.words(), settings))
    flags = [
        repr(read_yaml(settings.project_dir / "dbt_project.yml").get("flags")),
        *map(settings.args([]).value, _FLAGS),
    ]
    inputs = kit.code_version(
        _FORMAT, manifest.identity, rules, settings.profile, settings.target, flags, settings.inputs
    )
    if key in (known := _read(settings.target_dir / _CACHE, inputs)):
        return frozenset(known[key])
    cache = cache_dir(settings.target_dir) / _CACHE
    if key not in (known := _read(cache, inputs)):
        known = {key: _list(selection.words(), settings, manifest=settings.target_dir / "manifest.json")}
        known |= _read(cache, inputs)
        _write(cache, {"format": _FORMAT, "inputs": inputs, "selections": known})
    return frozenset(known[key])


def listed_for(command: Command, parse_key: str) -> frozenset[str]:
    """The unique ids that a command's own selection holds. dbt is asked once for all the commands with this key."""
    if (listed := _by_parse_key.get(parse_key)) is None:
        words = plan.listing_words(Args.parse(command.words, {}))
        listed = _by_parse_key[parse_key] = frozenset(_list(words, command.given, partition=command.partition))
        for key in list(_by_parse_key)[:-_KEPT_RUNS]:
            _by_parse_key.pop(key, None)
    return listed


def _list(
    selection: Sequence[str],
    settings: Settings,
    *,
    partition: kit.Partition | None = None,
    manifest: Path | None = None,
) -> list[str]:
    words = ["ls", "--output", "json", "--output-keys", "unique_id", *selection]
    with query(words, settings, about=" ".join(selection), partition=partition, manifest=manifest) as answer:
        for warning in answer.warnings:  # such as a misspelt name
            LOG.warning(warning)
        return sorted(json.loads(line)["unique_id"] for line in answer.lines if line.startswith('{"unique_id"'))


def _read(cache: Path, inputs: str) -> dict[str, list[str]]:
    try:
        saved = json.loads(cache.read_bytes())
        return dict(saved["selections"]) if saved["inputs"] == inputs else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _write(cache: Path, content: object) -> None:
    with contextlib.suppress(OSError), kit.replacing(cache) as draft:  # the disk may be full
        draft.write_text(json.dumps(content))
