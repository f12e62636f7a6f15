"""Asks dbt which nodes a selection holds, and remembers the answer in the target directory."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.definition.project_files import read_yaml
from rivers_dbt.definition.selection import Selection
from rivers_dbt.errors import DbtError
from rivers_dbt.results.events import Log, decode
from rivers_dbt.run.command import Command
from rivers_dbt.run.launch import launch
from rivers_dbt.run.run import LOG
from rivers_dbt.run.settings import Settings

_CACHE = "rivers-selections.json"
_FORMAT = 1
# The answer then depends on another run's files, or on whatever the Jinja reads.
_UNSTEADY = re.compile(r"\b(state|result|source_status)\b|\{[{%]")
_FLAGS = ("--indirect-selection", "--resource-types", "--exclude-resource-types")
_LAST_LINES = 20


def selected_ids(selection: Selection, manifest: Manifest, settings: Settings) -> frozenset[str]:
    """The unique ids that `dbt ls` gives for the selection, tests included."""
    if selection == Selection():
        return frozenset(manifest.entries)
    selectors = settings.project_dir / "selectors.yml"
    rules = selectors.read_bytes().decode(errors="replace") if selectors.exists() else ""
    key = " ".join(selection.words())
    if _UNSTEADY.search(key + (rules if selection.selector else "")):
        return frozenset(_list(selection, settings))
    flags = [
        repr(read_yaml(settings.project_dir / "dbt_project.yml").get("flags")),
        *map(settings.args([]).value, _FLAGS),
    ]
    inputs = kit.code_version(
        _FORMAT, manifest.identity, rules, settings.profile, settings.target, flags, settings.inputs
    )
    cache = settings.target_dir / _CACHE
    if key not in (known := _read(cache, inputs)):
        known = {key: _list(selection, settings, settings.target_dir / "manifest.json"), **_read(cache, inputs)}
        _write(cache, {"format": _FORMAT, "inputs": inputs, "selections": known})
    return frozenset(known[key])


def _list(selection: Selection, settings: Settings, manifest: Path | None = None) -> list[str]:
    words, masker = ["ls", "--output", "json", "--output-keys", "unique_id", *selection.words()], kit.Masker()
    with kit.private_dir() as scratch:
        command = Command(settings, words, None, masker, kept=None, scratch=scratch, last_run=b"")
        request = command.request(command.args, ReportOptions())
        request = dataclasses.replace(request, manifest=manifest)
        with launch(request, masker) as process:
            logs = [event for line in process for event in decode(line.raw) if isinstance(event, Log)]
    if process.returncode:
        said = [log.message for log in logs if log.level == "error"] or [log.message for log in logs]
        reason = masker.mask("\n".join(dict.fromkeys(said[-_LAST_LINES:])))
        raise DbtError(
            f"dbt ls failed with exit code {process.returncode} for `{' '.join(selection.words())}`:\n{reason}"
        )
    for warning in dict.fromkeys(log.message for log in logs if log.level == "warn"):  # such as a misspelt name
        LOG.warning(masker.mask(warning))
    lines = (line for log in logs for line in log.message.split("\n"))
    return sorted(json.loads(line)["unique_id"] for line in lines if line.startswith('{"unique_id"'))


def _read(cache: Path, inputs: str) -> dict[str, list[str]]:
    try:
        saved = json.loads(cache.read_bytes())
        return dict(saved["selections"]) if saved["inputs"] == inputs else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _write(cache: Path, content: object) -> None:
    with contextlib.suppress(OSError), kit.replacing(cache) as draft:  # it may be read-only
        draft.write_text(json.dumps(content))
