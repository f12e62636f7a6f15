"""Turns the manifest's nodes into rivers' outputs: their names, lineage and metadata."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.definition.code_versions import CodeVersions
from rivers_dbt.definition.manifest import Entry, Manifest
from rivers_dbt.definition.node import DbtNode, Meta, meta_of, node_of
from rivers_dbt.definition.profile import ProfileTarget
from rivers_dbt.definition.repeats import fails_late, is_batched, key_tests, may_append, only_adds, rewritten
from rivers_dbt.definition.selection import Selection, pattern, source_pattern
from rivers_dbt.definition.shared_tests import assign_checks, premature_tests
from rivers_dbt.definition.step import Definition, Output
from rivers_dbt.definition.tables import address_of, table_metadata


class Outputs:
    """The outputs of one selection.

    Args:
        base: What each definition of the project holds, with no outputs yet.
        selected: The unique ids that the selection holds.
        asset_def_fn: Called for every table of the project, since one that is not selected can still be a dep.
        source_assets: Names the assets that load a source.

    Attributes:
        defs: For each selected table, by unique id, its output with its deps.
        metas: The same outputs' `meta.rivers`, by name.
        partitions: For each table of the project that has partitions of its own, by name, their definition.
    """

    def __init__(
        self,
        manifest: Manifest,
        base: Definition,
        target: ProfileTarget,
        selection: Selection,
        selected: frozenset[str],
        asset_def_fn: Callable[[DbtNode], rs.AssetDef],
        source_assets: Callable[[DbtNode], list[str]],
    ) -> None:
        self._manifest, self._target, self._selection, self._selected = manifest, target, selection, selected
        has_hooks = any(entry.resource_type == "operation" for entry in manifest.entries.values())
        self._base = dataclasses.replace(base, has_hooks=has_hooks, exclude=selection.exclude)
        chosen = [entry for key, entry in manifest.entries.items() if entry.is_table and key in self._selected]
        self._reads = {entry.unique_id: manifest.reads(entry.unique_id) for entry in chosen if not entry.is_foreign}
        if not self._reads:
            words = " ".join(selection.words())
            raise ValueError(f"`{words}` selects no model, seed or snapshot in {target.project_dir}.")
        self._checks, self._waits = assign_checks(manifest, self._reads, self._selected)
        self.defs: dict[str, rs.AssetDef] = {}
        self.metas: dict[str, Meta] = {}
        self._runs: dict[str, Output] = {}
        self._views: list[str] = []
        self._rewritten = rewritten(manifest)
        every = dict(self._define(asset_def_fn))
        kit.check_names(every.items())
        self._names = {key: output.name or "" for key, output in every.items()}
        self.partitions = {each.name or "": each.partitions_def for each in every.values() if each.partitions_def}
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
        owned = {key for run in runs.values() for key in (*run.guards, *run.checks)} | {t.unique_id for t in tests}
        loose = _patterns(
            entry
            for key, entry in self._manifest.entries.items()
            if entry.is_test and key in self._selected and key not in owned
            if not (len(entry.parents) == 1 and entry.parents[0] in self.defs)
        )
        return dataclasses.replace(self._base, outputs=runs, whole=tuple(whole), loose_tests=loose)

    def as_separate_steps(self) -> Definition:
        """Each output also gets a dep on the other tables that its tests read."""
        for key, tables in self._waits.items():
            kit.complete(self.defs[key], deps=[self._names[table] for table in tables])
        runs = {self._names[key]: run._replace(tests=self._own_tests(key)) for key, run in self._runs.items()}
        return dataclasses.replace(self._base, outputs=runs, shared=True)

    def note_unloaded(self, sources: Mapping[str, str]) -> None:
        """`sources` names, by unique id, those that nothing is known to load. `doctor` lists them."""
        for key, output in self.defs.items():
            if names := [sources[each] for each in self._runs[key].reads if each in sources]:
                kit.complete(output, metadata={"table/reads_unloaded": "\n".join(names)})

    def _own_tests(self, unique_id: str) -> dict[str, str]:
        children = self._manifest.children(unique_id)
        return _patterns(e for e in children if e.is_test and len(e.parents) == 1 and e.unique_id in self._selected)

    def _define(self, asset_def_fn: Callable[[DbtNode], rs.AssetDef]) -> Iterator[tuple[str, rs.AssetDef]]:
        manifest, target = self._manifest, self._target
        versions = CodeVersions(manifest, target.project_dir, self._base.inputs)
        for key, entry in manifest.entries.items():
            if not entry.is_table:
                continue
            props = entry.props
            if props["config"]["materialized"] == "view":
                self._views.append(key)
            version = versions.of(props) if key in self._reads else None
            node = node_of(props, version)
            output = kit.define_output(asset_def_fn, node, key)
            if not output.partitions_def and (partitions := meta_of(node).partitions):
                output.partitions_def = partitions.definition()
            if key in self._reads:
                metadata, meta = table_metadata(props, manifest, target), meta_of(node)
                self.metas[output.name or ""] = meta
                deps = [meta.deps] if isinstance(meta.deps, str) else meta.deps
                self.defs[key] = kit.complete(output, metadata=metadata, code_version=version, deps=deps)
                self._runs[key] = self._run(entry, props, version or "")
            yield key, output

    def _link(self, source_assets: Callable[[DbtNode], list[str]]) -> None:
        read = {entry.unique_id: entry for entries in self._reads.values() for entry in entries}
        sources = {key: node_of(entry.props) for key, entry in read.items() if entry.resource_type == "source"}
        assets = {key: [name] for key, name in self._names.items()}
        assets |= {key: source_assets(source) for key, source in sources.items()}
        relations = {key: source.props.get("relation_name") or "" for key, source in sources.items()}
        self._base.assets.update({key: (relations.get(key, ""), tuple(names)) for key, names in assets.items()})

        def inputs(key: str) -> tuple[str, ...]:
            entries = self._reads.get(key) or self._manifest.reads(key)
            return tuple(name for entry in entries for name in assets.get(entry.unique_id, ()))

        for key, output in self.defs.items():
            self._runs[key] = self._runs[key]._replace(inputs=inputs(key))
            kit.complete(output, deps=self._runs[key].inputs)
        self._base = dataclasses.replace(self._base, views={self._names[key]: inputs(key) for key in self._views})

    def _run(self, entry: Entry, props: Mapping[str, Any], code_version: str) -> Output:
        manifest, reads, config = self._manifest, self._reads[entry.unique_id], props["config"]
        tests = [child for child in manifest.children(entry.unique_id) if child.is_test]
        functions = [each for each in reads if each.resource_type == "function" and each.unique_id in self._selected]
        checks = self._checks.get(entry.unique_id, ())
        guards = [test for test in checks if not any(manifest.is_table(key) for key in test.parents)]
        own = [test for test in tests if len(test.parents) == 1 and test.unique_id in self._selected]
        proofs = [test.unique_id for test in (*own, *checks) if test.resource_type == "test" and test not in guards]
        is_rewritten = config["materialized"] in self._rewritten
        return Output(
            unique_id=entry.unique_id,
            pattern=pattern(entry.fqn),
            file=props["original_file_path"] if props["package_name"] == manifest.project else "",
            table=address_of(props),
            relation=props["relation_name"],
            code_version=code_version,
            appends=is_rewritten or may_append(config, manifest.adapter),
            fails_late=is_rewritten or fails_late(config, manifest.adapter),
            only_adds=not is_rewritten and only_adds(config),
            can_refresh=entry.resource_type != "snapshot" and config.get("full_refresh") is not False,
            key_tests=key_tests(config, tests),
            proofs=(*proofs, entry.unique_id) if is_batched(config) else tuple(proofs),
            is_empty=entry.resource_type == "model" and not props.get("raw_code", "").strip(),
            reads=tuple(each.unique_id for each in reads),
            sources=tuple(source_pattern(each.fqn) for each in reads if each.resource_type == "source"),
            needs=_patterns(functions),
            functions=tuple(address_of(each.props) for each in functions),
            guards=_patterns(guards),
            checks=_patterns(test for test in checks if test not in guards),
            left_out=tuple(pattern(test.fqn) for test in tests if test.unique_id not in self._selected),
        )


def _patterns(entries: Iterable[Entry]) -> dict[str, str]:
    return {entry.unique_id: pattern(entry.fqn) for entry in entries}
