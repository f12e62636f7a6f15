"""Asks dbt which nodes a selection holds, and remembers the answer in the target directory."""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.invocation import DbtInvocation
from rivers_dbt.location import Location
from rivers_dbt.manifest import Manifest
from rivers_dbt.plan import Selection

_CACHE = "rivers-selections.json"
_FORMAT = 1
_NEEDS_STATE = re.compile(r"\b(state|result|source_status)\b")


def selected_ids(selection: Selection, manifest: Manifest, location: Location) -> frozenset[str]:
    """The unique ids that `dbt ls` gives for the selection, tests included."""
    if selection == Selection():
        return frozenset(manifest.entries)
    selectors = location.project_dir / "selectors.yml"
    rules = selectors.read_bytes().decode(errors="replace") if selectors.exists() else ""
    key = " ".join(selection.words())
    if _NEEDS_STATE.search(key + (rules if selection.selector else "")):  # the answer depends on another run's files
        return frozenset(_list(selection, location))
    indirect = location.args([]).value("--indirect-selection")
    inputs = kit.code_version(_FORMAT, manifest.identity, rules, location.profile, location.target, indirect)
    cache = location.target_dir / _CACHE
    if key not in (known := _read(cache, inputs)):
        known = {key: _list(selection, location), **_read(cache, inputs)}
        _write(cache, {"format": _FORMAT, "inputs": inputs, "selections": known})
    return frozenset(known[key])


def _list(selection: Selection, location: Location) -> list[str]:
    invocation = DbtInvocation(location, ["ls", "--output", "json", "--output-keys", "unique_id", *selection.words()])
    return sorted(json.loads(line)["unique_id"] for line in invocation._printed() if line.startswith('{"unique_id"'))


def _read(cache: Path, inputs: str) -> dict[str, list[str]]:
    try:
        saved = json.loads(cache.read_bytes())
        return dict(saved["selections"]) if saved["inputs"] == inputs else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _write(cache: Path, content: object) -> None:
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=cache.parent) as scratch:  # it may be read-only
        Path(scratch, _CACHE).write_text(json.dumps(content))
        os.replace(Path(scratch, _CACHE), cache)
