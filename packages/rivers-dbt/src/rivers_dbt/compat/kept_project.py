"""Keeps the project that one command has parsed and linked, so that the later commands of its run need do neither."""

import functools
import pkgutil
import sys
from typing import Any

manifest: Any = None


def keep() -> None:
    """Call this before the first command."""
    compiler_class = pkgutil.resolve_name("dbt.compilation:Compiler")
    config_class = pkgutil.resolve_name("dbt.config.runtime:RuntimeConfig")
    plain_compile, plain_load = compiler_class.compile, config_class.load_dependencies
    graphs: list[Any] = []
    packages: dict[str, Any] = {}

    def compile_graph(compiler: Any, parsed: Any, *rest: object, **more: object) -> Any:
        global manifest
        if parsed is manifest:
            compiler.initialize()
        else:
            manifest, graphs[:] = parsed, [plain_compile(compiler, parsed, *rest, **more)]
            packages.update(compiler.config.load_dependencies())
        return graphs[0]

    def load_dependencies(config: Any, *rest: object, **more: object) -> Any:
        if config.dependencies is None and packages:
            config.dependencies = packages | {config.project_name: config}
        return plain_load(config, *rest, **more)

    compiler_class.compile, config_class.load_dependencies = compile_graph, load_dependencies
    plugins = pkgutil.resolve_name("dbt.plugins.manager:PluginManager")
    plugins.get_prefixed_modules = staticmethod(functools.cache(plugins.get_prefixed_modules))  # it lists all packages


def reset() -> bool:
    """Undo what a command has left. False if that cannot be known, because it ran a user's Python."""
    if manifest is None:
        return False
    nodes = (*manifest.nodes.values(), *getattr(manifest, "functions", {}).values())
    compiled = [node for node in nodes if getattr(node, "compiled", False) and node.resource_type != "seed"]
    for node in compiled:  # dbt would not put an ephemeral model into a test or a hook a second time
        node.compiled, node.compiled_code, node.extra_ctes_injected, node.extra_ctes = False, None, False, []
    if duckdb := sys.modules.get("dbt.adapters.duckdb.connections"):  # it keeps its file open until Python exits
        duckdb.DuckDBConnectionManager.close_all_connections()
    return all(node.language == "sql" for node in compiled)
