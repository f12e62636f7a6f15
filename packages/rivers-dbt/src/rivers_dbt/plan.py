"""Decides what dbt is asked to run: a step's outputs and partition, as arguments."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import rivers_integration_kit as kit
from rivers_dbt.args import Args

# The kinds of output that each command writes.
WRITES = {
    "build": ("model", "seed", "snapshot"),
    "clone": ("model", "seed", "snapshot"),
    "run": ("model",),
    "seed": ("seed",),
    "snapshot": ("snapshot",),
}
_SELECTS_NODES = (*WRITES, "test", "compile", "show", "ls", "list", "docs generate")
_OWN_SELECTION = ("--select", "-s", "--models", "--model", "-m", "--selector", "--inline", "--inline-direct")


@dataclass(frozen=True)
class Selection:
    select: str = "fqn:*"
    exclude: str = ""
    selector: str = ""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str):
                raise TypeError(f'{name}= must be one string, such as "orders+ tag:daily", not {value!r}.')
        if self.selector and (self.select != "fqn:*" or self.exclude):
            raise ValueError("selector= cannot be combined with select= or exclude=. Put them in selectors.yml.")

    def words(self) -> list[str]:
        if self.selector:
            return ["--selector", self.selector]
        return [*_option("--select", self.select.split() or ["fqn:*"]), *_option("--exclude", self.exclude.split())]


class Output(NamedTuple):
    """What a run needs to know of one output. Other nodes are given as `pattern`s.

    Attributes:
        file: Its file inside the project. Empty in a package.
        table: `database/schema.name`, the name of its lock.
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
    file: str = ""
    table: str = ""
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
        exclude: The definition's own, for tests that are newer than the manifest.
        whole: Arguments that select all the outputs at once, which dbt evaluates far faster than a list of them.
    """

    outputs: Mapping[str, Output]
    target_dir: Path
    exclude: str = ""
    whole: tuple[str, ...] = ()


def pattern(fqn: Sequence[str]) -> str:
    """A selector for exactly one node.

    A plain `fqn:` also matches a folder of that name, and cannot hold a space. With a wildcard, dbt matches the whole.
    """
    text = re.sub(r"[\s,*?\[\]]", "?", ".".join(fqn))
    return f"fqn:{text[:-1]}[{text[-1]}]" if re.match(r"\w", text[-1]) else f"fqn:{text[:-1]}?"


def source_pattern(fqn: Sequence[str]) -> str:
    return "source:" + ".".join(re.sub(r"[^\w-]", "?", part) for part in (fqn[0], *fqn[-2:]))


def selects_for_itself(args: Args) -> bool:
    return args.has(*_OWN_SELECTION)


def is_narrowed(args: Args) -> bool:
    """Whether the user's own arguments may leave outputs alone."""
    types = ("--resource-types", "--exclude-resource-types")
    by_type = any(args.value(option, option[:-1]) for option in types)
    return selects_for_itself(args) or args.has("--exclude") or by_type or args.command == "retry"


def can_select_whole(args: Args, definition: Definition, names: Sequence[str]) -> bool:
    if args.command not in _SELECTS_NODES or selects_for_itself(args) or len(names) < len(definition.outputs):
        return False
    # Beside --selector, dbt ignores --exclude.
    return bool(definition.whole) and not ("--selector" in definition.whole and args.has("--exclude"))


def select_each(args: Args, definition: Definition, names: Sequence[str], owed_tests: Iterable[str] = ()) -> Args:
    """Select these outputs one by one, with their tests and the ones that an earlier attempt did not pass."""
    outputs = [definition.outputs[name] for name in names]
    if selects_for_itself(args):
        return args
    if args.command == "source freshness":
        sources = [source for output in outputs for source in output.sources]
        return args.plus(*_option("--select", sources)) if sources else args.plus("--exclude", "source:*")
    if args.command not in _SELECTS_NODES:
        return args
    chosen = [each for output in outputs for each in (output.pattern, *output.needs)]
    if len(outputs) == len(definition.outputs):
        chosen += [test for output in outputs for test in output.checks]
    # A singular test can have the same fqn as a model.
    left_out = {test for output in outputs for test in output.left_out}.difference(chosen)
    args = args.plus(*_option("--select", [*chosen, *owed_tests]))
    args = args.plus(*_option("--exclude", [*definition.exclude.split(), *sorted(left_out)]))
    return args if args.variable("--indirect-selection") else args.default("--indirect-selection", "buildable")


def in_partition(args: Args, partition: kit.Partition | None) -> Args:
    """Tell dbt the run's partition. It travels in the environment, since a change of `--vars` means a full parse."""
    if partition is None:
        return args
    env = {**args.env, "RIVERS_PARTITION_KEY": partition.key}
    if not (partition.start and partition.end):
        return Args(args.words, env)
    start, end = _utc(partition.start), _utc(partition.end)
    args = Args(args.words, env | {"RIVERS_PARTITION_START": start, "RIVERS_PARTITION_END": end})
    if args.command not in ("build", "run") or args.has("--sample"):
        return args
    return args.default("--event-time-start", start).default("--event-time-end", end)


def _utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC) if moment.tzinfo else moment:%Y-%m-%d %H:%M:%S}"


def _option(name: str, values: Sequence[str]) -> list[str]:
    return [name, *dict.fromkeys(values)] if values else []
