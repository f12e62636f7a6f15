"""Finds the outputs whose code is no longer the code that the definitions were loaded from."""

import dataclasses
import logging
import time
from collections.abc import Iterable
from pathlib import Path

import rivers_integration_kit as kit
from rivers_dbt.definition.code_versions import CodeVersions
from rivers_dbt.definition.manifest import read_manifest
from rivers_dbt.definition.project_files import survey
from rivers_dbt.definition.step import Definition, Output
from rivers_dbt.errors import REFRESH_MANIFEST, DbtError
from rivers_dbt.run.queries import query
from rivers_dbt.run.settings import Settings

# For each project: a state of its files and settings, and the code versions in that state.
_parsed: dict[Path, tuple[str, dict[str, str]]] = {}


class Edits:
    """The files' times and sizes tell that nothing has changed. Otherwise a parse tells what has.

    Attributes:
        files: The fingerprint of the project's files at the last look.
    """

    def __init__(self, definition: Definition, settings: Settings, log: logging.Logger) -> None:
        self._origin, self._log, self._began = definition.origin, log, time.time_ns()
        # A run's own vars or target can change a setting too, but that is no edit.
        self._settings = dataclasses.replace(
            settings,
            profiles_dir=self._origin.profiles_dir or settings.profiles_dir,
            profile=self._origin.profile,
            target=self._origin.target,
            inputs=definition.inputs,
        )
        self.look()

    def look(self) -> None:
        self.files = survey(self._settings.project_dir).fingerprint

    @property
    def suspected(self) -> bool:
        return self.files != self._origin.files

    def among(self, outputs: Iterable[Output]) -> set[str]:
        """The unique ids of those that were edited."""
        if not self.suspected:
            return set()
        versions = self._versions()
        return {output.unique_id for output in outputs if versions.get(output.unique_id) != output.code_version}

    def of_seed(self, unique_id: str, outputs: Iterable[Output]) -> set[str]:
        """dbt reads a seed's rows only when it loads them, which can be long after it has parsed the project."""
        files = [
            self._settings.project_dir / each.file for each in outputs if each.unique_id == unique_id and each.file
        ]
        return {unique_id for file in files if file.exists() and file.stat().st_ctime_ns > self._began}

    def _versions(self) -> dict[str, str]:
        settings = self._settings
        state = kit.code_version(self.files, settings.profiles_dir, settings.profile, settings.target, settings.inputs)
        if (known := _parsed.get(settings.project_dir)) and known[0] == state:
            return known[1]
        try:
            with query(["parse", "--write-json"], settings) as answer:
                manifest = read_manifest(answer.target_path / "manifest.json")
        except DbtError as error:
            self._log.warning(f"The project's files have changed, and any model may have. {REFRESH_MANIFEST}\n{error}")
            versions = {}
        else:
            of = CodeVersions(manifest, settings.project_dir, settings.inputs).of
            versions = {key: of(entry.props) for key, entry in manifest.entries.items() if entry.is_table}
        _parsed[settings.project_dir] = (state, versions)
        return versions
