"""Turns the manifest's nodes into rivers' outputs: their names, lineage and metadata."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.definition.code_versions import CodeVersions
from rivers_dbt.definition.manifest import Entry, Manifest
from rivers_dbt.definition.node import DbtNode, meta_of, node_of
from rivers_dbt.definition.profile import ProfileTarget
from rivers_dbt.definition.repeats import may_append
from rivers_dbt.definition.selection import Selection, pattern, source_pattern
from rivers_dbt.definition.shared_tests import assign_checks, premature_tests
from rivers_dbt.definition.step import Definition, Inputs, Output
from rivers_dbt.definition.tables import address_of, table_metadata


class Outputs:
    """The outputs of one selection.

    Args:
        selected: The unique ids that the selection holds.
        asset_def_fn: Called for every table of the project, since one that is not selected can still be a dep.
        source_assets: Names the assets that load a source.

    Attributes:
        defs: For each selected table, by unique id, its output with its deps.
    """

    def __init__(
        self,
        manifest: Manifest,
        target_dir: Path,
        target: ProfileTarget,
        inputs: Inputs,
        selection: Selection,
        selected: frozenset[str],
        asset_def_fn: Callable[[DbtNode], rs.AssetDef],
        source_assets: Callable[[DbtNode], list[str]],
    ) -> None:
        self._manifest, self._target_dir, self._target = manifest, target_dir, target
        self._inputs, self._selection, self._selected = inputs, selection, selected
        chosen = [entry for key, entry in manifest.entries.items() if entry.is_table and key in self._selected]
        self._reads = {entry.unique_id: manifest.reads(entry.unique_id) for entry in chosen if not entry.is_foreign}
        if not self._reads:
            words = " ".join(selection.words())
            raise ValueError(f"`{words}` selects no model, seed or snapshot in {target.project_dir}.")
        self._checks, self._waits = assign_checks(manifest, self._reads, self._selected)
        self.defs: dict[str, rs.AssetDef] = {}
        self._runs: dict[str, Output] = {}
        every = dict(self._define(asset_def_fn))
        kit.check_names(every.items())
        self._names = {key: output.name or "" for key, output in every.items()}
        self._link(source_assets)

    def as_one_step(self) -> Definition:
        selection = self._selection
        tests = premature_tests(self._manifest, self.defs)
        too_early = [pattern(test.fqn) for test in tests if test.unique_id in self._selected]
        if selection.selector:
            whole = [] if too_early else selection.words()
        else:
            whole = Selection(selection.select, " ".join([selection.exclude, *too_early])).words()
        runs = {self._names[key]: run for key, run in self._runs.items()}
        return Definition(runs, self._target_dir, self._inputs, selection.exclude, tuple(whole))

    def as_separate_steps(self) -> dict[str, Definition]:
        """By output name. Each output also gets a dep on the other tables that its tests read."""
        for key, tables in self._waits.items():
            kit.complete(self.defs[key], deps=[self._names[table] for table in tables])
        target_dir, exclude = self._target_dir, self._selection.exclude
        runs = {self._names[key]: run for key, run in self._runs.items()}
        return {name: Definition({name: run}, target_dir, self._inputs, exclude) for name, run in runs.items()}

    def _define(self, asset_def_fn: Callable[[DbtNode], rs.AssetDef]) -> Iterator[tuple[str, rs.AssetDef]]:
        manifest, target = self._manifest, self._target
        versions = CodeVersions(manifest, target.project_dir, self._inputs)
        for key, entry in manifest.entries.items():
            if not entry.is_table:
                continue
            props = entry.props
            version = versions.of(props) if key in self._reads else None
            node = node_of(props, version)
            output = kit.define_output(asset_def_fn, node, key)
            if key in self._reads:
                metadata, deps = table_metadata(props, manifest, target), meta_of(node).deps
                deps = [deps] if isinstance(deps, str) else deps
                self.defs[key] = kit.complete(output, metadata=metadata, code_version=version, deps=deps)
                self._runs[key] = self._run(entry, props)
            yield key, output

    def _link(self, source_assets: Callable[[DbtNode], list[str]]) -> None:
        read = {entry.unique_id: entry for entries in self._reads.values() for entry in entries}
        sources = {key: node_of(entry.props) for key, entry in read.items() if entry.resource_type == "source"}
        assets = {key: [name] for key, name in self._names.items()}
        assets |= {key: source_assets(source) for key, source in sources.items()}
        for key, output in self.defs.items():
            kit.complete(output, deps=[name for entry in self._reads[key] for name in assets.get(entry.unique_id, ())])

    def _run(self, entry: Entry, props: Mapping[str, Any]) -> Output:
        reads, config = self._reads[entry.unique_id], props["config"]
        tests = [child for child in self._manifest.children(entry.unique_id) if child.is_test]
        functions = [each for each in reads if each.resource_type == "function"]
        return Output(
            unique_id=entry.unique_id,
            pattern=pattern(entry.fqn),
            file=props["original_file_path"] if props["package_name"] == self._manifest.project else "",
            table=address_of(props),
            relation=props["relation_name"],
            appends=may_append(config, self._manifest.adapter),
            fails_late=any(config.get(key) for key in ("post-hook", "grants", "persist_docs")),
            is_empty=entry.resource_type == "model" and not props.get("raw_code", "").strip(),
            sources=tuple(source_pattern(each.fqn) for each in reads if each.resource_type == "source"),
            needs=tuple(pattern(each.fqn) for each in functions if each.unique_id in self._selected),
            checks=tuple(pattern(test.fqn) for test in self._checks.get(entry.unique_id, ())),
            left_out=tuple(pattern(test.fqn) for test in tests if test.unique_id not in self._selected),
        )
