"""Decides what dbt is asked to run: a step's outputs, as arguments."""

from collections.abc import Iterable, Sequence

from rivers_dbt.definition.selection import option
from rivers_dbt.definition.step import Definition
from rivers_dbt.plan.args import Args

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
        return args.plus(*option("--select", sources)) if sources else args.plus("--exclude", "source:*")
    if args.command not in _SELECTS_NODES:
        return args
    chosen = [each for output in outputs for each in (output.pattern, *output.needs)]
    if len(outputs) == len(definition.outputs):
        chosen += [test for output in outputs for test in output.checks]
    # A singular test can have the same fqn as a model.
    left_out = {test for output in outputs for test in output.left_out}.difference(chosen)
    args = args.plus(*option("--select", [*chosen, *owed_tests]))
    args = args.plus(*option("--exclude", [*definition.exclude.split(), *sorted(left_out)]))
    return args if args.variable("--indirect-selection") else args.default("--indirect-selection", "buildable")
