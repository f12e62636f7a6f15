"""All that a manifest says about how each node is made, so that a run can tell whether that has changed."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.definition.node import meta_in
from rivers_dbt.definition.project_files import ENV_VAR, package_dirs, read_yaml
from rivers_dbt.definition.repeats import is_batched, may_append
from rivers_dbt.definition.selection import pattern
from rivers_dbt.definition.sources import has_limits

STORED = ("table", "incremental", "seed", "snapshot", "source")

_REUSABLE = ("table", "view", "incremental", "seed")
_STRATEGIES = (None, "default", "append", "merge", "delete+insert", "insert_overwrite", "microbatch")
_HOOKS = ("pre-hook", "post-hook", "pre_hook", "post_hook", "sql_header")
_LABELS = frozenset({"access", "docs", "freshness", "group", "meta", "tags"})
_OWN_TESTS = ("unique", "not_null", "accepted_values", "relationships")
_UNIT_TEST = ("given", "expect", "overrides", "checksum")

# These patterns read Jinja. v2's manifest does not say which macros a macro calls.
_CALL = re.compile(r"""(\w+)\s*\(|dispatch\s*\(\s*(?:macro_name\s*=\s*)?["'](\w+)""")
# Such SQL can read or write anything, and compiling the node to look at it would run it once more.
_RUNS_SQL = re.compile(
    r"\b(run_query|statement|set_sql_header|adapter\.(execute|add_query|(create|drop|rename|truncate|expand)_\w+))\s*\("
)
_READS_BATCH = re.compile(r"""\.batch\b|["']batch["']\s*[\])]|__dbt_internal_microbatch""")
_VAR = re.compile(r"\bvar\b")
_REF = r"""(ref|source)\([\w\s"',=.-]+\)"""
_ONLY_A_REF = re.compile(rf"{_REF}|\{{\{{\s*(get_where_subquery\({_REF}\)|{_REF})\s*\}}\}}")
_MAY_BE_JINJA = re.compile(r"\{[{%#]|\b(var|env_var|doc|ref|source)\s*\(")
_NAMING = re.compile(r"generate_\w+_name\w*")


@dataclass(frozen=True, slots=True)
class Recipe:
    """A table, source or test.

    Attributes:
        label: Its name in messages.
        kind: Its materialization, or `source`, `test` or `unit_test`.
        pattern: Selects it.
        place: Its database, schema and identifier.
        parents: The tables and sources that it reads, also through ephemeral models.
        settings: A hash of all that shapes it, but for its compiled SQL.
        obstacle: Why it can never be left alone, if so.
        is_vouched_for: `meta.rivers.reuse` is true.
        appends: Building it twice could add its rows twice.
        keeps_other_rows: Building one partition leaves the others as they are.
        is_batched: It is a microbatch model.
        file: For a seed, its file.
        needs_compiling: Its SQL can change while `settings` stay the same.
        freshness_query: For a source with freshness limits, SQL whose answer changes when rows arrive.
    """

    unique_id: str
    label: str
    kind: str
    pattern: str
    relation: str
    place: tuple[str | None, str | None, str]
    parents: tuple[str, ...]
    settings: str
    obstacle: str = ""
    is_vouched_for: bool = False
    appends: bool = False
    keeps_other_rows: bool = False
    has_contract: bool = False
    is_batched: bool = False
    file: Path | None = None
    needs_compiling: bool = True
    freshness_query: str = ""


@dataclass(frozen=True)
class Recipes:
    """Those of one parse.

    Attributes:
        tests: For each table, the tests that read it, or a source or an ephemeral model that it reads.
        own_tests: For each table, the tests that read nothing else.
    """

    adapter: str
    nodes: Mapping[str, Recipe]
    tests: Mapping[str, list[str]]
    own_tests: Mapping[str, list[str]]

    def reads(self, unique_id: str) -> list[str]:
        """The tables and sources that a node reads, also through views. The nearest come first."""
        found = dict.fromkeys(self.nodes[unique_id].parents)
        for key in (queue := list(found)):
            if key in self.nodes and self.nodes[key].kind == "view":
                queue += [parent for parent in self.nodes[key].parents if parent not in found]
                found |= dict.fromkeys(self.nodes[key].parents)
        return list(found)


def read_recipes(path: Path, project_dir: Path, variables: object, env: Mapping[str, str]) -> Recipes:
    """`variables` and `env` are those that the manifest was parsed with."""
    whole = json.loads(path.read_bytes())
    reader = _Reader(whole, project_dir, variables, env)
    nodes, on_node, own_tests = {}, dict[str, list[str]](), dict[str, list[str]]()
    for key, props in reader.props.items():
        if props["resource_type"] in ("test", "unit_test"):
            nodes[key], parents = reader.test(props), _parents(props)
            for parent in parents:
                on_node.setdefault(parent, []).append(key)
            if len(parents) == 1:
                own_tests.setdefault(parents[0], []).append(key)
        elif props["resource_type"] == "source":
            nodes[key] = reader.source(props)
        elif props["resource_type"] in ("model", "seed", "snapshot") and _kind(props) != "ephemeral":
            nodes[key] = reader.table(props)
    tests = {}
    for key in nodes.keys() & whole["nodes"].keys():
        read, inlined = reader.reads(reader.props[key])
        concerned = [key, *inlined, *(each for each in read if each.startswith("source."))]
        tests[key] = sorted({test for each in concerned for test in on_node.get(each, ())})
    return Recipes(whole["metadata"]["adapter_type"], nodes, tests, own_tests)


class _Reader:
    def __init__(self, whole: Mapping[str, Any], project_dir: Path, variables: object, env: Mapping[str, str]) -> None:
        sections = ("nodes", "sources", "unit_tests")
        self.props: dict[str, Any] = {key: props for name in sections for key, props in whole.get(name, {}).items()}
        project, self._adapter = whole["metadata"]["project_name"], whole["metadata"]["adapter_type"]
        self._dirs = {**package_dirs(project_dir), project: project_dir}
        self._macros: dict[str, list[str]] = {}  # the project's and its packages', by the name that calls them
        self._macros_with: dict[re.Pattern[str], dict[str, bool]] = {}
        config = read_yaml(project_dir / "dbt_project.yml")
        overriding, built_in, own = {project, *_before_dbt(config, self._dirs)}, set[str](), set[str]()
        for macro in whole["macros"].values():
            name, package = macro["name"].rpartition("__")[2], macro["package_name"]
            if package not in self._dirs:
                built_in.add(name)
                continue
            for each in {name, macro["name"]}:
                self._macros.setdefault(each, []).append(macro["macro_sql"])
            if package in overriding:
                own.add(name)
        self._custom = {name for name in own if name.startswith("materialization_")}
        # A macro that replaces one of dbt's shapes tables without showing in their compiled SQL.
        self._overrides = self._code_of(name for name in own & built_in if not _NAMING.fullmatch(name))
        # So do the project's hooks, which can create the functions that models call, or change the session's settings.
        hooks = [props.get("raw_code") or "" for key, props in sorted(self.props.items()) if "-on-run-start-" in key]
        self._starts_with_hook = bool(hooks)
        unseen = "\n".join([*hooks, *self._code_of(self._called("\n".join(hooks))), *self._overrides])
        all_vars = repr([variables, config.get("vars"), read_yaml(project_dir / "vars.yml")])
        self._common = kit.code_version(
            unseen,
            all_vars if _VAR.search(unseen) else "",
            [env.get(name) for name in ENV_VAR.findall(unseen)],
            whole["metadata"]["dbt_version"],
            repr([config.get("flags"), config.get("dispatch")]),
        )

    def reads(self, props: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """The tables and sources that a node reads, and the ephemeral models in between."""
        found, inlined = list[str](), list[str]()
        for key in (queue := _parents(props)):
            if key in self.props and _kind(self.props[key]) == "ephemeral":
                inlined.append(key)
                queue += [parent for parent in _parents(self.props[key]) if parent not in queue]
            else:
                found.append(key)
        return found, inlined

    def table(self, props: Mapping[str, Any]) -> Recipe:
        config, kind = props["config"], _kind(props)
        file = self._dirs.get(props["package_name"], Path()) / props["original_file_path"]
        has_contract = bool((config.get("contract") or {}).get("enforced"))
        declares = has_contract or any((config.get("persist_docs") or {}).values())
        declared = [props.get(key) for key in ("columns", "constraints", "description")] if declares else None
        return self._recipe(
            props,
            [props.get("checksum"), declared, meta_in(props).reuse],
            obstacle=self._obstacle(props),
            is_vouched_for=meta_in(props).reuse is True,
            appends=may_append({**config, "materialized": kind}, self._adapter),
            keeps_other_rows=kind == "incremental"
            and config.get("on_schema_change") in (None, "ignore", "fail")
            and not config.get("full_refresh"),
            has_contract=has_contract,
            is_batched=is_batched(config),
            file=file if kind == "seed" else None,
            needs_compiling=kind != "seed",
        )

    def test(self, props: Mapping[str, Any]) -> Recipe:
        if props["resource_type"] == "unit_test":
            return self._recipe(props, [*map(props.get, _UNIT_TEST), self._fixtures(props)], needs_compiling=False)
        about = props.get("test_metadata") or {}
        texts = [str(each) for each in (*about.get("kwargs", {}).values(), props["config"].get("where"))]
        is_plain = (
            about.get("name") in _OWN_TESTS
            and not (about.get("namespace") or self._overrides or self.reads(props)[1])
            and all(_ONLY_A_REF.fullmatch(text) or not _MAY_BE_JINJA.search(text) for text in texts)
        )
        obstacle = "its Jinja runs SQL of its own" if not is_plain and self._has(_RUNS_SQL, props) else ""
        more = [props.get("checksum"), about]
        return self._recipe(props, more, obstacle=obstacle, needs_compiling=not (is_plain or obstacle))

    def _fixtures(self, props: Mapping[str, Any]) -> list[bytes]:
        """v2's manifest only names the files of a unit test."""
        root = self._dirs.get(props["package_name"], Path())
        parts = (*(props.get("given") or ()), props.get("expect") or {})
        if not (names := {Path(each["fixture"]).stem for each in parts if each.get("fixture")}):
            return []
        folders = read_yaml(root / "dbt_project.yml").get("test-paths") or ["tests"]
        files = sorted(file for folder in folders for file in (root / folder).rglob("*") if file.stem in names)
        return [file.read_bytes() for file in files if file.is_file()]

    def source(self, props: Mapping[str, Any]) -> Recipe:
        field = props.get("loaded_at_field")
        # The count also shows rows that were deleted, or came late. The limits' `filter` would hide some.
        query = f"select max({field}) as newest, count(*) as how_many from {props.get('relation_name')}"
        return self._recipe(
            props,
            None,
            obstacle="its meta.rivers.reuse is false" if meta_in(props).reuse is False else "",
            # A hook may load it, after the check.
            freshness_query=query if field and has_limits(props) and not self._starts_with_hook else "",
        )

    def _recipe(self, props: Mapping[str, Any], more: object, **fields: Any) -> Recipe:
        parents, relation = tuple(self.reads(props)[0]), props.get("relation_name") or ""
        config = {key: value for key, value in props["config"].items() if key not in _LABELS and value is not None}
        known = (self.props[key] for key in sorted(parents) if key in self.props)
        read = [(each.get("relation_name"), each["config"].get("event_time")) for each in known]
        return Recipe(
            unique_id=props["unique_id"],
            label=".".join(filter(None, (props.get("source_name"), props["name"]))),
            kind=_kind(props),
            pattern=pattern(props["fqn"]),
            relation=relation,
            place=(props.get("database"), props.get("schema"), props.get("identifier") or props.get("alias") or ""),
            parents=parents,
            settings=kit.code_version(self._common, config, relation, read, more),
            **fields,
        )

    def _obstacle(self, props: Mapping[str, Any]) -> str:
        config, kind = props["config"], _kind(props)
        strategy = config.get("incremental_strategy") if kind == "incremental" else None
        if meta_in(props).reuse is False:
            return "its meta.rivers.reuse is false"
        if props["resource_type"] == "snapshot":
            return "it is a snapshot"
        if (props.get("language") or "sql") != "sql":
            return "it is a Python model"
        if kind not in _REUSABLE or any(name.startswith(f"materialization_{kind}_") for name in self._custom):
            return f"its materialization {kind} is not one of dbt's plain ones"
        if strategy not in _STRATEGIES:
            return f"its incremental strategy {strategy} is not one of dbt's plain ones"
        if strategy == "microbatch" and self._has(_READS_BATCH, props):
            return "its Jinja reads the batch, so its SQL is not known beforehand"
        if any(config.get(key) for key in _HOOKS):
            return "it has a hook or a SQL header"
        if meta_in(props).reuse is True:
            return ""
        if refusing := [key for key in self.reads(props)[1] if meta_in(self.props[key]).reuse is False]:
            return f"the meta.rivers.reuse of {self.props[refusing[0]]['name']}, which is a part of it, is false"
        return "its Jinja runs SQL of its own" if self._has(_RUNS_SQL, props) else ""

    def _has(self, jinja: re.Pattern[str], props: Mapping[str, Any]) -> bool:
        """Whether it is in the node, in one of its ephemeral models, or in a macro that they reach."""
        about = props.get("test_metadata") or {}
        inlined = (self.props[key].get("raw_code") or "" for key in self.reads(props)[1])
        code = "\n".join([props.get("raw_code") or "", str(about.get("kwargs")), *inlined])
        found = self._macros_with.setdefault(jinja, {})
        for name in (called := self._called(code)) - found.keys():
            found[name] = any(map(jinja.search, self._code_of([name])))
        return bool(jinja.search(code)) or any(found[name] for name in called)

    def _called(self, code: str) -> set[str]:
        return {called or dispatched for called, dispatched in _CALL.findall(code)} & self._macros.keys()

    def _code_of(self, names: Iterable[str]) -> list[str]:
        """Of these macros, and of those that they reach."""
        found = set(names)
        for name in (queue := list(found)):
            queue += (fresh := self._called("\n".join(self._macros[name])) - found)
            found |= fresh
        return sorted(sql for name in found for sql in self._macros[name])


def _before_dbt(config: Mapping[str, Any], packages: Iterable[str]) -> list[str]:
    """The packages whose macros the project lets take the place of dbt's own."""
    if (config.get("flags") or {}).get("require_explicit_package_overrides_for_builtin_materializations") is False:
        return list(packages)
    rules = [rule for rule in config.get("dispatch") or () if rule.get("macro_namespace") == "dbt"]
    return [name for rule in rules for name in rule.get("search_order") or ()]


def _kind(props: Mapping[str, Any]) -> str:
    kind: str = props["resource_type"]
    return props["config"].get("materialized") or kind if kind == "model" else kind


def _parents(props: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys((props.get("depends_on") or {}).get("nodes") or ()))
