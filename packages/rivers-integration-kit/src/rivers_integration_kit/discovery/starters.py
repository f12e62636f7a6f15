"""What a plugin tells `rivers-integrations init`, through its attribute `starter`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rivers_integration_kit.discovery.findings import Finding


@dataclass(frozen=True)
class Setup:
    """What a plugin has found, and its part of `definitions.py`.

    Attributes:
        findings: What it found, and the connections or variables that are still missing. They hold no secret.
        imports: The lines that the code needs. `rivers` is imported as `rs`.
        code: Lines that define the steps.
        steps: The variables in `code` that hold lists of steps.
        resources: For each resource's name, the expression that makes it.
    """

    findings: Sequence[Finding]
    imports: Sequence[str] = ()
    code: str = ""
    steps: Sequence[str] = ()
    resources: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def literal(path: Path | str) -> str:
        """Python's way to write a path or a text, so that a file's name never becomes code."""
        return json.dumps(path.as_posix() if isinstance(path, Path) else path, ensure_ascii=False)


@dataclass(frozen=True)
class Starter:
    """How `init` sets a tool up.

    Attributes:
        find: Takes the files under the working directory, and the variables that hold the loaders' steps.
        example: Gives the files of a small project, by path. It is told whether a loader's example already writes
            `raw.sales`, with the columns `id`, `tea`, `grams` and `sold_on`, to the DuckDB file `warehouse.duckdb`.
        is_loader: Loaders are asked first.
    """

    find: Callable[[Sequence[Path], Sequence[str]], Setup]
    example: Callable[[bool], Mapping[str, str]] | None = None
    is_loader: bool = True
