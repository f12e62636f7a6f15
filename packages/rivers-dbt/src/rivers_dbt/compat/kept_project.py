"""Keeps the project that one command has parsed and linked, so that the later commands of its run need do neither."""

import pkgutil
from collections.abc import Callable
from typing import Any

# In a fork of the process that has parsed the project.
manifest: Any = None


def keep(fork: Callable[[], None]) -> None:
    """Call `fork` when the graph is linked. dbt has by then selected nothing, and has no thread and no connection."""
    compiler_class = pkgutil.resolve_name("dbt.compilation:Compiler")
    plain, graphs = compiler_class.compile, []

    def compile_graph(compiler: Any, parsed: Any, *rest: object, **more: object) -> Any:
        global manifest
        if parsed is manifest:
            compiler.initialize()
        else:
            manifest, graphs[:] = parsed, [plain(compiler, parsed, *rest, **more)]
            fork()
        return graphs[0]

    compiler_class.compile = compile_graph
