"""What a step takes from its definition to its runs. It can be pickled for a worker, so it is small."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    """What a run needs to know of one output. Other nodes are given as `pattern`s, in a mapping by unique id.

    Attributes:
        file: Its file inside the project. Empty in a package.
        table: Its address, but for the server.
        relation: The same as SQL.
        code_version: Ours, whatever an `asset_def_fn` made of it.
        appends: Building it twice could add its rows twice.
        fails_late: It can fail after its rows were committed, as in a hook.
        only_adds: If its main statement touches no row, the table is as it was.
        is_empty: Its file holds no code, so dbt passes over it.
        inputs: The names of the assets that it reads.
        reads: The unique ids of the tables, sources, ephemeral models and functions that it reads.
        sources: The sources among those.
        needs: The functions among those that it must create.
        functions: Their addresses.
        tests: For a step of its own, the tests that read nothing else.
        guards: The tests on the sources and ephemeral models that it reads.
        checks: The tests on several tables that it runs.
        left_out: Tests on it that the definition does not hold.
        only_tested: This command keeps its table, and only runs its tests.
        can_refresh: dbt heeds `--full-refresh` for it. If not, that would append as ever.
        key_tests: The unique ids of the tests whose failure shows that building it again would append.
        proofs: The unique ids of what must succeed before its new rows count as good: its data tests, and the model
            itself if it is built in batches.
    """

    unique_id: str
    pattern: str
    table: kit.TableAddress
    file: str = ""
    relation: str = ""
    code_version: str = ""
    appends: bool = False
    fails_late: bool = False
    only_adds: bool = False
    is_empty: bool = False
    inputs: tuple[str, ...] = ()
    reads: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    needs: Mapping[str, str] = {}
    functions: tuple[kit.TableAddress, ...] = ()
    tests: Mapping[str, str] = {}
    guards: Mapping[str, str] = {}
    checks: Mapping[str, str] = {}
    left_out: tuple[str, ...] = ()
    only_tested: bool = False
    can_refresh: bool = False
    key_tests: tuple[str, ...] = ()
    proofs: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return self.unique_id.partition(".")[0]


class Origin(NamedTuple):
    """What a manifest was parsed from. `files` is their fingerprint, or empty if they had changed since."""

    files: str
    profiles_dir: Path | None
    profile: str | None
    target: str | None


@dataclass(frozen=True)
class Definition:
    """The outputs of one call of `assets()` or `model_assets()`, by name.

    Attributes:
        target_dir: Holds the manifest that they come from.
        inputs: The project's, which the code versions cover.
        has_hooks: The project has `on-run-start` or `on-run-end` hooks.
        views: For each view of the project, by name, the assets that it reads.
        exclude: The definition's own, for tests that are newer than the manifest.
        whole: Arguments that select all the outputs at once, which dbt evaluates far faster than a list of them.
        shared: Each output is a step of its own, and a command serves those that are ready.
        assets: For each table and source that a definition of the project knows, by unique id: its relation, and the
            assets that write it.
        loose_tests: The selected tests that belong to no output, such as one on a source that no model reads.
    """

    outputs: Mapping[str, Output]
    target_dir: Path
    inputs: Inputs
    origin: Origin
    has_hooks: bool = False
    views: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    exclude: str = ""
    whole: tuple[str, ...] = ()
    shared: bool = False
    assets: dict[str, tuple[str, tuple[str, ...]]] = field(default_factory=dict)
    loose_tests: Mapping[str, str] = field(default_factory=dict)
