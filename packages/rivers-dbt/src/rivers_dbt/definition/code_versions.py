"""A model's code version: dbt's checksum, which covers only its own file, plus whatever else shapes its table."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.definition.project_files import ENV_VAR, file_hash, package_dirs, read_yaml
from rivers_dbt.definition.step import Inputs

# These adapters also lend their macros to others, as dbt_postgres does to Redshift.
_BUILT_IN = ("dbt", "dbt_postgres", "dbt_spark", "dbt_fabric")
_LABELS = frozenset({"access", "docs", "enabled", "freshness", "group", "meta", "tags"})
# For these, dbt adds what the YAML says to what the file says. For any other key the file wins.
_MERGED = frozenset({"pre-hook", "post-hook", "column_types", "contract", "grants", "packages", "quoting"})
_VAR = re.compile(r"""\bvar\s*\(\s*(?:["']([\w.-]+)["']\s*[,)])?""")
_CONFIG_CALL = re.compile(r"\{\{[-+]?\s*config\s*\(.*?\)\s*[-+]?\}\}|\bdbt\.config\s*\(.*", re.DOTALL)
_CONFIG_KEY = re.compile(r"""([\w-]+)(?:\s*=|["']\s*:)""")
_READS_META = re.compile(r"""\.meta(_get|_require)?\b|["']meta["']\s*[,)\]]""")


class CodeVersions:
    """Computes the code versions of one manifest, under the `vars` and `env` of a project or a resource."""

    def __init__(self, manifest: Manifest, project_dir: Path, inputs: Inputs) -> None:
        self._manifest = manifest
        self._given_vars, self._env = (
            {name: value for name, value in given.items() if not kit.is_secret_name(name)} for given in inputs
        )
        self._dirs = {**package_dirs(project_dir), manifest.project: project_dir}
        self._vars = {name: read_yaml(path / "dbt_project.yml").get("vars") or {} for name, path in self._dirs.items()}
        self._vars[manifest.project] |= read_yaml(project_dir / "vars.yml").get("vars") or {}
        built_in = {*_BUILT_IN, f"dbt_{manifest.adapter}"}
        self._own = {key: macro for key, macro in manifest.macros.items() if macro.package not in built_in}
        self._materializations: dict[str, list[str]] = {}
        for key, macro in self._own.items():
            if found := re.fullmatch(rf"materialization_(.+)_(default|{manifest.adapter})", macro.name):
                self._materializations.setdefault(found[1], []).append(key)
        self._by_calls: dict[tuple[str, ...], tuple[str, frozenset[str], frozenset[str], bool]] = {}
        self._of_inlined: dict[str, str] = {}

    def of(self, props: Mapping[str, Any]) -> str:
        config = props["config"]
        calls = (*props["depends_on"].get("macros", ()), *self._materializations.get(config["materialized"], ()))
        macros, macro_vars, macro_env, macros_read_meta = self._macros(calls)
        code = "\n".join([props.get("raw_code", ""), *_texts([config.get("pre-hook"), config.get("post-hook")])])
        extras = {
            "macros": macros,
            "vars": self._values({*macro_vars, *_VAR.findall(code)}, props["package_name"]),
            "config": _yaml_config(props),
            "meta": config.get("meta") if macros_read_meta or _READS_META.search(code) else None,
            "contract": _contract(props),
            "inlined": [self._inlined(key) for key in props["depends_on"].get("nodes", ()) if self._is_inlined(key)],
            "seed": self._large_seed(props),
            "signature": _signature(props),
            "env": {name: self._env[name] for name in {*ENV_VAR.findall(code), *macro_env} & self._env.keys()},
        }
        checksum: str = props["checksum"]["checksum"]
        extras = {key: value for key, value in extras.items() if value}
        return kit.code_version(checksum, extras) if extras else checksum

    def _macros(self, calls: tuple[str, ...]) -> tuple[str, frozenset[str], frozenset[str], bool]:
        """A hash of the macros that these calls reach, and the vars, variables and `meta` that they read."""
        if calls not in self._by_calls:
            reached, stack = set(), list(calls)
            while stack:
                if (key := stack.pop()) not in reached and key in self._manifest.macros:
                    reached.add(key)
                    stack += self._manifest.macros[key].calls
            sql = "\n".join(self._own[key].sql for key in sorted(reached) if key in self._own).replace("\r\n", "\n")
            digest = sql and kit.code_version(sql)
            names, variables = frozenset(_VAR.findall(sql)), frozenset(ENV_VAR.findall(sql))
            self._by_calls[calls] = (digest, names, variables, bool(_READS_META.search(sql)))
        return self._by_calls[calls]

    def _values(self, names: set[str], package: str) -> dict[str, Any]:
        if not names:
            return {}
        visible: dict[str, Any] = {}
        for declared in (self._vars.get(package, {}), self._vars[self._manifest.project]):
            visible |= {name: value for name, value in declared.items() if name not in self._dirs}
            visible |= declared[package] if isinstance(declared.get(package), dict) else {}
        visible |= self._given_vars
        # An empty name stands for one that is computed, which could be any.
        return {str(name): repr(value) for name, value in visible.items() if name in names or "" in names}

    def _is_inlined(self, unique_id: str) -> bool:
        """Whether a node's code runs as a part of the queries that name it: an ephemeral model, or a function."""
        entry = self._manifest.entries.get(unique_id)
        return entry is not None and entry.resource_type in ("model", "function") and not entry.is_table

    def _inlined(self, unique_id: str) -> str:
        if unique_id not in self._of_inlined:
            self._of_inlined[unique_id] = self.of(self._manifest.entries[unique_id].props)
        return self._of_inlined[unique_id]

    def _large_seed(self, props: Mapping[str, Any]) -> str | None:
        """For a seed over 1 MB, dbt's checksum is only its path."""
        if props["checksum"]["name"] != "path":
            return None
        return file_hash(self._dirs.get(props["package_name"], Path()) / props["original_file_path"])


def _yaml_config(props: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that shape the table and do not come from the model's own file. The manifest mixes the two."""
    calls = " ".join(_CONFIG_CALL.findall(props.get("raw_code", "")))
    in_file = {re.sub("^(pre|post)_hook$", r"\1-hook", key) for key in _CONFIG_KEY.findall(calls)}
    config = props["config"]
    keys = {key.replace("_hook", "-hook") for key in props.get("unrendered_config", ())} - _LABELS
    return {
        key: config.get(key)
        for key in keys
        if key not in in_file or (key in _MERGED and not all(text in calls for text in _texts(config.get(key))))
    }


def _contract(props: Mapping[str, Any]) -> list[Any]:
    """Under an enforced contract, the columns in the YAML become the table's definition."""
    if not (props["config"].get("contract") or {}).get("enforced"):
        return []
    columns = [(name, column.get("data_type"), column.get("constraints")) for name, column in props["columns"].items()]
    return [columns, props.get("constraints")]


def _signature(props: Mapping[str, Any]) -> list[Any]:
    if props["resource_type"] != "function":
        return []
    arguments = [(each["name"], each["data_type"], each.get("default_value")) for each in props["arguments"]]
    return [arguments, props["returns"]["data_type"]]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
