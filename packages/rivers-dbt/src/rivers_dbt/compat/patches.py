"""Everything that changes dbt from the inside. Each patch gives the same results as the code that it replaces, sooner.

They apply only to the versions in `versions.PATCHED`, and `RIVERS_DBT_PATCHES=0` turns them all off.
"""

import collections
import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import pkgutil
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from .any_connection import parse_for_any_connection
from .cache_warming import repeat_in_server
from .on_demand import dataclass_methods_on_demand, semantic_layer_on_demand
from .versions import patches_apply

_MACRO = re.compile(r"\{%-?\s*(macro|materialization|test)\s")
_ONE_NODE = re.compile(r"([^*\[\]]*\.[^*\[\]]*)(?:\[(\w)\]|(\?))")

# For each callback that does not need all debug events, the names of those that it needs.
DEBUG_EVENTS_HEARD: dict[object, tuple[str, ...]] = {}

_plain: dict[str, Any] = {}


def apply() -> None:
    """Call this once, before anything imports dbt."""
    if patches_apply():
        for patch in PATCHES:
            patch()


def _replaces(name: str) -> Callable[[Callable[..., Any]], None]:
    """Put the function in the place of `module:attribute`, which stays in `_plain` under the function's name."""

    def replace(function: Callable[..., Any]) -> None:
        owner, attribute = re.split(r"[:.](?=\w+$)", name)
        _plain[function.__name__] = getattr(pkgutil.resolve_name(owner), attribute)
        setattr(pkgutil.resolve_name(owner), attribute, function)

    return replace


def serializers_on_demand() -> None:
    """mashumaro writes four methods for each of dbt's many classes, and a class for each default in a JSON schema."""

    from mashumaro.exceptions import UnresolvedTypeReferenceError

    class Unwritten:
        def __init__(self, cls: type, name: str, write: Callable[[], None], write_stub: Callable[[], None]) -> None:
            self.cls, self.name, self.write, self.write_stub = cls, name, write, write_stub

        def __get__(self, instance: object, owner: type) -> Any:
            try:
                self.write()
            except UnresolvedTypeReferenceError:  # someone looks at the class while its module is still loading
                self.write_stub()
            return vars(self.cls)[self.name].__get__(instance, owner)

    def postpone(
        verb: str, plain: Any, cls: type, format_name: str = "dict", dialect: Any = None, **coder: Any
    ) -> None:
        as_usual = functools.partial(plain, cls, format_name, dialect, **coder)
        if not cls.__module__.startswith(("dbt.", "dbt_common.", "mashumaro.")):
            as_usual()
            return
        options = {"format_name": format_name, "default_dialect": dialect, **coder}
        for name in (f"{verb}_{format_name}", f"__mashumaro_{verb}_{format_name}__"):
            setattr(cls, name, Unwritten(cls, name, functools.partial(_write_method, cls, verb, options), as_usual))

    mixin = pkgutil.resolve_name("mashumaro.mixins.dict")
    mixin.compile_mixin_packer = functools.partial(postpone, "to", mixin.compile_mixin_packer)
    mixin.compile_mixin_unpacker = functools.partial(postpone, "from", mixin.compile_mixin_unpacker)

    @_replaces("mashumaro.jsonschema.schema:_default")
    def default(kind: object, value: object, *rest: object, **more: object) -> object:
        is_json = value is None or (type(value) is kind and kind in (bool, int, str))
        return value if is_json else _plain["default"](kind, value, *rest, **more)

    @_replaces("dbt_common.dataclass_schema:build_json_schema")
    def build_json_schema(cls: type) -> object:
        repeat_in_server(_json_schema, cls)
        return _plain["build_json_schema"](cls)


def _write_method(cls: type, verb: str, options: dict[str, Any]) -> None:
    builder = pkgutil.resolve_name("mashumaro.core.meta.code.builder:CodeBuilder")
    method = builder(cls, allow_postponed_evaluation=False, **options)
    (method.add_pack_method if verb == "to" else method.add_unpack_method)()
    repeat_in_server(_write_method, cls, verb, options)


def _json_schema(cls: Any) -> None:
    cls.json_schema()


def jinja_compiled_once() -> None:
    """dbt compiles the same text again for each node, and each macro again in each run."""
    from dbt_common.clients import jinja
    from jinja2 import Undefined

    @_replaces("dbt_common.clients.jinja:MacroFuzzEnvironment.compile")
    def compile(environment: Any, source: object, *rest: object, **more: object) -> object:
        # While it parses, dbt gives each node an environment with an Undefined of its own.
        if rest or more or type(source) is not str or environment.undefined is not Undefined or jinja.MACRO_DEBUGGING:
            return _plain["compile"](environment, source, *rest, **more)
        return _compiled(source, isinstance(environment, jinja.NativeSandboxEnvironment))


@functools.lru_cache(maxsize=2048)
def _compiled(source: str, native: bool) -> object:
    code = _plain["compile"](_environment(native), source)
    if _MACRO.match(source):  # other text can hold a run's values
        repeat_in_server(_compiled, source, native)
    return code


@functools.cache
def _environment(native: bool) -> object:
    return pkgutil.resolve_name("dbt_common.clients.jinja:get_environment")(native=native)


def namespaces_in_bulk() -> None:
    """For each node and each call of an adapter, dbt wraps every macro of the project, through six calls apiece."""
    from dbt.clients.jinja import MacroGenerator
    from dbt.context.macros import MacroNamespace
    from dbt.context.manifest import ManifestContext

    if issubclass(MacroNamespace, collections.ChainMap):  # from 1.12, dbt wraps a macro when it is called
        return

    @_replaces("dbt.context.macros:MacroNamespaceBuilder.build_namespace")
    def build_namespace(builder: Any, macros_by_package: dict[str, dict[str, Any]], context: Any) -> object:
        new, node, stack = object.__new__, builder.node, builder.thread_ctx
        for package, macros in macros_by_package.items():
            made = {}
            for name, macro in macros.items():
                made[name] = each = new(MacroGenerator)
                each.context, each.macro, each.node, each.stack = context, macro, node, stack
            if package in builder.internal_package_names:
                builder.internal_packages[package] = made
            elif made:
                builder.packages[package] = made
                if package in (builder.search_package, builder.root_package):
                    (builder.locals if package == builder.search_package else builder.globals).update(made)
        return _plain["build_namespace"](builder, {}, context)

    @_replaces("dbt.context.manifest:ManifestContext.to_dict")
    def to_dict(context: Any) -> Any:
        if type(context.namespace) is not MacroNamespace:
            return _plain["to_dict"](context)
        values = super(ManifestContext, context).to_dict()
        for layer in reversed(list(context.namespace._search_order())):
            values.update(layer)
        return values


def unheard_events_dropped() -> None:
    """dbt turns dozens of debug events for each node into protobuf messages, also when nothing listens."""
    from dbt_common.events.base_types import BaseEvent, DebugLevel, EventLevel

    @_replaces("dbt_common.events.base_types:DebugLevel.__init__")
    def remember(event: Any, *words: object, **fields: object) -> None:
        vars(event)["_given"] = (words, fields)

    class Message:
        def __get__(self, event: Any, owner: type) -> object:
            words, fields = vars(event)["_given"]
            BaseEvent.__init__(event, *words, **fields)
            return event.pb_msg

    DebugLevel.pb_msg = Message()

    @_replaces("dbt_common.events.event_manager:EventManager.fire_event")
    def fire_event(manager: Any, e: Any, level: object = None, *rest: object, **more: object) -> None:
        if (
            (level or e.level_tag()) is not EventLevel.DEBUG
            or any((*rest, *more.values()))
            or any(logger.level == EventLevel.DEBUG for logger in manager.loggers)
            or any(_hears(callback, type(e).__name__) for callback in manager.callbacks)
        ):
            _plain["fire_event"](manager, e, level, *rest, **more)


def _hears(callback: Any, debug_event: str) -> bool:
    for known, names in DEBUG_EVENTS_HEARD.items():
        if callback is known:
            return debug_event in names
    return getattr(callback, "__module__", "") != "dbt.tracking"  # which only counts a kind of warning


def graph_linked_quickly() -> None:
    """dbt serializes each node twice to learn its type, and looks for a cycle in the slowest way."""
    networkx = pkgutil.resolve_name("networkx")

    @_replaces("dbt.compilation:Linker.get_graph_summary")
    def get_graph_summary(linker: Any, manifest: Any) -> dict[int, dict[str, Any]]:
        numbers = {name: number for number, name in enumerate(linker.graph)}
        summary = {}
        for name, successors in linker.graph.adjacency():
            summary[numbers[name]] = {"name": name, "type": str(manifest.expect(name).resource_type)}
            if successors:
                summary[numbers[name]]["succ"] = [numbers[each] for each in successors]
        return summary

    @_replaces("dbt.compilation:Linker.find_cycles")
    def find_cycles(linker: Any) -> object:
        return None if networkx.is_directed_acyclic_graph(linker.graph) else _plain["find_cycles"](linker)


def subset_cut_first() -> None:
    """To order the selected nodes, dbt copies the whole graph and then takes nearly all of it away again."""
    networkx = pkgutil.resolve_name("networkx")

    @_replaces("dbt.graph.graph:Graph.get_subset_graph")
    def get_subset_graph(graph: Any, selected: Iterable[str]) -> Any:
        whole, chosen = graph.graph, set(selected)
        if len(chosen) > len(whole) / 2 or not all(map(whole.has_node, chosen)):
            return _plain["get_subset_graph"](graph, chosen)
        between = _reached(whole._succ, chosen) & _reached(whole._pred, chosen)
        part = networkx.DiGraph()
        part.add_nodes_from(node for node in whole if node in between)
        part.add_edges_from((a, b, data) for a in part for b, data in whole._succ[a].items() if b in between)
        return _plain["get_subset_graph"](type(graph)(part), chosen)


def _reached(neighbours: dict[str, dict[str, object]], start: set[str]) -> set[str]:
    found, stack = set(start), list(start)
    while stack:
        fresh = neighbours[stack.pop()].keys() - found
        found |= fresh
        stack += fresh
    return found


def schemas_listed_once() -> None:
    """To learn which schemas there are, dbt makes a relation for every node of the project."""

    @_replaces("dbt.adapters.base.impl:BaseAdapter._get_cache_schemas")
    def get_cache_schemas(adapter: Any, nodes: Iterable[Any]) -> Any:
        if adapter.type() in ("duckdb", "postgres"):  # another adapter's relation may depend on more of the node
            nodes = {(node.database, node.schema, repr(node.quoting_dict)): node for node in nodes}.values()
        return _plain["get_cache_schemas"](adapter, nodes)


def relations_matched_by_name_first() -> None:
    """To find a model's table, dbt compares each part of its name with every relation of the schema, in two ways."""
    matches = pkgutil.resolve_name("dbt.adapters.base.relation:BaseRelation.matches")

    @_replaces("dbt.adapters.base.impl:BaseAdapter._make_match")
    def make_match(adapter: Any, relations_list: list[Any], database: str, schema: str, identifier: str) -> Any:
        relations = relations_list
        if isinstance(identifier, str) and relations and type(relations[0]).matches is matches:
            name = identifier.lower().strip(relations[0].quote_character)
            if name.isascii():  # an adapter may change its case first, which keeps only these letters as they are
                relations = [each for each in relations if name in str(each.path.identifier).lower()]
        return _plain["make_match"](adapter, relations, database, schema, identifier)


def secrets_found_quickly() -> None:
    """Each `adapter.dispatch` raises and catches errors, and each error decodes the whole environment to mask it."""
    prefix = os.fsencode(pkgutil.resolve_name("dbt_common.constants:SECRET_ENV_PREFIX"))

    @_replaces("dbt_common.exceptions.base:env_secrets")
    def env_secrets() -> Any:
        encoded = vars(os.environ).get("_data") if os.supports_bytes_environ else None
        return _plain["env_secrets"]() if encoded is None or prefix in b"\0".join(encoded) else []


def callers_named_quickly() -> None:
    """To name the module that declares a behaviour flag, dbt reads the source code of every frame on the stack."""

    @_replaces("dbt_common.behavior_flags:BehaviorFlagRendered._default_source")
    def default_source(flag: object) -> str:
        names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        return next((name for name in names if name and name != "dbt_common.behavior_flags"), "Unknown")


def date_grammar_built_once() -> None:
    """For the result of each query, agate builds the grammar of dates in words five times over."""
    parsedatetime = pkgutil.resolve_name("parsedatetime")
    shared = types.SimpleNamespace(**vars(parsedatetime) | {"Constants": functools.cache(parsedatetime.Constants)})
    for module in ("agate.data_types.date", "agate.data_types.date_time"):
        vars(importlib.import_module(module))["parsedatetime"] = shared


def locks_without_a_tracker() -> None:
    """dbt's locks serve only threads, but are of a kind for which Python starts a second process to clean up."""
    if "fork" in multiprocessing.get_all_start_methods():
        vars(pkgutil.resolve_name("dbt.mp_context"))["_MP_CONTEXT"] = multiprocessing.get_context("fork")


def fqn_indexed() -> None:
    """dbt tries each selector on every node. For one that can match only one fqn, an index names the few to try."""
    networkx = pkgutil.resolve_name("networkx")

    @_replaces("dbt.graph.selector_methods:QualifiedNameSelectorMethod.search")
    def search(method: Any, included: set[str], selector: str) -> Iterator[str]:
        if not (parts := _ONE_NODE.fullmatch(selector)):
            return _plain["search"](method, included, selector)  # type: ignore[no-any-return]
        if "_rivers_fqns" not in vars(method.manifest):
            method.manifest._rivers_fqns = _FqnIndex(method)
        found = method.manifest._rivers_fqns.candidates("".join(filter(None, parts.groups())))
        return (key for key, n in found if key in included and method.node_is_match(selector, n.fqn, n.is_versioned))

    @_replaces("dbt.graph.graph:Graph.nodes")
    def nodes(graph: Any) -> Any:
        if not networkx.is_frozen(graph.graph):
            return _plain["nodes"](graph)
        if "_rivers_nodes" not in vars(graph):  # a view filters all the nodes each time that it is listed
            graph._rivers_nodes = frozenset(_plain["nodes"](graph))
        return graph._rivers_nodes


class _FqnIndex:
    def __init__(self, method: Any) -> None:
        self._by_length: dict[int, list[tuple[str, Any]]] = {}
        self._by_blanks: dict[tuple[int, ...], dict[str, list[Any]]] = {}
        self._odd = []  # dbt also compares a selector with a name letter for letter
        for found in method.non_source_nodes(_Everything()):
            fqn = found[1].fqn
            for text in (os.path.normcase(".".join(fqn)), os.path.normcase(".".join(fqn[1:]))):
                self._by_length.setdefault(len(text), []).append((text, found))
            if "[" in text or "?" in text:
                self._odd.append(found)

    def candidates(self, wanted: str) -> list[Any]:
        """The nodes whose fqn, with or without its package, is `wanted`, where `?` is any character."""
        blanks = [place for place, letter in enumerate(wanted) if letter == "?"]
        if (shape := (len(wanted), *blanks)) not in self._by_blanks:
            table = self._by_blanks[shape] = {}
            for text, found in self._by_length.get(len(wanted), ()):
                for place in blanks:
                    text = f"{text[:place]}?{text[place + 1 :]}"
                table.setdefault(text, []).append(found)
        return self._by_blanks[shape].get(os.path.normcase(wanted), []) + self._odd


class _Everything:
    def __contains__(self, item: object) -> bool:
        return True


def manifest_for_listing(path: Path) -> Any:
    """The manifest in this file, or None. With it, `dbt ls` need not read and check the whole project."""
    from dbt.contracts.graph.manifest import Manifest
    from dbt.version import __version__

    if not patches_apply():
        return None

    @_replaces("dbt.task.list:ListTask.generate_json")
    def generate_json(task: Any) -> Iterator[str]:  # one event, not one for each node
        yield "\n".join(json.dumps({"unique_id": node.unique_id}) for node in task._iterate_selected_nodes())

    with contextlib.suppress(ValueError, LookupError):
        saved = json.loads(path.read_bytes())
        if saved["metadata"]["dbt_version"] == __version__:
            return Manifest.from_dict({key: value for key, value in saved.items() if key not in ("disabled", "docs")})
    return None


PATCHES = (
    locks_without_a_tracker,  # before anything asks for the context
    dataclass_methods_on_demand,
    serializers_on_demand,
    jinja_compiled_once,
    namespaces_in_bulk,
    unheard_events_dropped,
    graph_linked_quickly,
    subset_cut_first,
    schemas_listed_once,
    fqn_indexed,
    relations_matched_by_name_first,
    secrets_found_quickly,
    callers_named_quickly,
    date_grammar_built_once,
    semantic_layer_on_demand,  # before anything imports the parser
    parse_for_any_connection,
)
