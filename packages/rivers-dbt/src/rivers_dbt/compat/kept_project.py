"""Keeps the project that one command has parsed and linked, so that the later commands of its run need do neither."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

# In a fork of the process that has parsed the project.
manifest: Any = None


def keep(fork: Callable[[], None]) -> None:
    """Call `fork` when the graph is linked. dbt has by then selected nothing, and has no thread and no connection."""
    compiler_class = pkgutil.resolve_name("dbt.compilation:Compiler")
    plain = compiler_class.compile
    graphs: list[Any] = []
    packages: dict[str, Any] = {}

    def compile_graph(compiler: Any, parsed: Any, *rest: object, **more: object) -> Any:
        global manifest
        if parsed is manifest:
            compiler.initialize()
        else:
            manifest, graphs[:] = parsed, [plain(compiler, parsed, *rest, **more)]
            packages.update(compiler.config.load_dependencies())
            fork()
        return graphs[0]

    def load_dependencies(config: Any, *rest: object, **more: object) -> Any:
        if config.dependencies is None and packages:
            config.dependencies = packages | {config.project_name: config}
        return plain_load(config, *rest, **more)

    config_class = pkgutil.resolve_name("dbt.config.runtime:RuntimeConfig")
    plain_load, config_class.load_dependencies = config_class.load_dependencies, load_dependencies
    compiler_class.compile = compile_graph
    plugins = pkgutil.resolve_name("dbt.plugins.manager:PluginManager")
    plugins.get_prefixed_modules = staticmethod(functools.cache(plugins.get_prefixed_modules))  # it lists all packages
