"""What a step takes from its definition to its runs. It is pickled for workers, so it is small."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import rivers_integration_kit as kit


class Inputs(NamedTuple):
    """The `vars` and `env` of a project or a resource, with `${VAR}` references as they were written."""

    vars: Mapping[str, Any] = {}
    env: Mapping[str, str] = {}

    def under(self, other: "Inputs") -> "Inputs":
        return Inputs({**self.vars, **other.vars}, {**self.env, **other.env})

    def __repr__(self) -> str:
        return f"Inputs({[*self.vars]}, {[*self.env]})"  # a value can be a secret


class Output(NamedTuple):
    """What a run needs to know of one output. Other nodes are given as `pattern`s.

    Attributes:
        file: Its file inside the project. Empty in a package.
        table: Its address, but for the server.
        relation: The same as SQL.
        appends: Building it twice could add its rows twice.
        fails_late: It has hooks, grants or comments, which can fail after its rows were committed.
        is_empty: Its file holds no code, so dbt passes over it.
        sources: The sources that it reads.
        needs: The functions that it calls.
        checks: Tests that `dbt build` on the whole project runs for it, but a selection of it alone does not reach.
        left_out: Tests on it that the definition does not hold.
    """

    unique_id: str
    pattern: str
    table: kit.TableAddress
    file: str = ""
    relation: str = ""
    appends: bool = False
    fails_late: bool = False
    is_empty: bool = False
    sources: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return self.unique_id.partition(".")[0]


@dataclass(frozen=True)
class Definition:
    """The outputs of one step, by name.

    Attributes:
        target_dir: Holds the manifest that they come from.
        inputs: The project's, which the code versions cover.
        exclude: The definition's own, for tests that are newer than the manifest.
        whole: Arguments that select all the outputs at once, which dbt evaluates far faster than a list of them.
    """

    outputs: Mapping[str, Output]
    target_dir: Path
    inputs: Inputs
    exclude: str = ""
    whole: tuple[str, ...] = ()
