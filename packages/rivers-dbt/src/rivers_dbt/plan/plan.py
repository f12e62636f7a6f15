"""Decides what dbt is asked to run: a step's outputs, as arguments."""

from collections.abc import Container, Iterable, Sequence, Set

from rivers_dbt.definition.selection import option
from rivers_dbt.definition.step import Definition, Output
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
_READ_ONLY = ("test", "compile", "show", "ls", "list", "docs generate", "source freshness", "parse", "debug", "deps")
_SELECT = ("--select", "-s", "--models", "--model", "-m")
_BY_TYPE = ("--resource-types", "--exclude-resource-types")
_OWN_SELECTION = (*_SELECT, "--selector", "--inline", "--inline-direct")
_FOR_LISTING = ("--selector", "--state", "--indirect-selection")
_OF_PROJECT = ("--vars", "--project-dir", "--profiles-dir", "--profile")


def may_write(command: str) -> bool:
    return command not in _READ_ONLY


def selects_for_itself(args: Args) -> bool:
    return args.has(*_OWN_SELECTION)


def is_narrowed(args: Args) -> bool:
    """Whether the user's own arguments may leave outputs alone."""
    by_type = any(args.value(option, option[:-1]) for option in _BY_TYPE)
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
    if args.command not in _SELECTS_NODES:
        return _select_sources(args, outputs)
    chosen = [output.pattern for output in outputs if not output.only_tested]
    chosen += [each for output in outputs for each in (*output.needs.values(), *output.guards.values())]
    if len(outputs) == len(definition.outputs):
        chosen += [test for output in outputs for test in output.checks.values()]
    left_out = [test for output in outputs for test in output.left_out]
    return _select(args, definition, [*chosen, *owed_tests], left_out, "buildable")


def select_steps(
    args: Args, definition: Definition, names: Sequence[str], listed: Container[str] | None, *, edited: bool
) -> Args | None:
    """Select the outputs of steps that share a command, with their tests. None if there is nothing to run.

    Args:
        listed: What the selection in the user's arguments holds, if they have one. It narrows the steps'.
        edited: The project may have tests that are newer than the definition.
    """
    outputs = [definition.outputs[name] for name in names]
    if args.command not in _SELECTS_NODES:
        return _select_sources(args, outputs)
    chosen, left_out = [], [test for output in outputs for test in output.left_out]
    for output in outputs:
        is_built = not output.only_tested and (listed is None or output.unique_id in listed)
        chosen += [output.pattern] if is_built else []
        for key, node in {**output.needs, **output.guards, **output.checks, **output.tests}.items():
            if listed is not None and key not in listed:
                left_out.append(node)
            elif not (is_built and key in output.tests):  # dbt finds those itself
                chosen.append(node)
    if not chosen:
        return None
    args = args.without_values(*_SELECT, "--selector").without("--fail-fast", "-x", "--no-fail-fast")
    # `buildable` walks through all the ancestors of each output.
    return _select(args.plus("--no-fail-fast"), definition, chosen, left_out, "buildable" if edited else "cautious")


def bad_inputs(definition: Definition, names: Iterable[str], bad: Set[str]) -> dict[str, set[str]]:
    """For each of these outputs that reads `bad` assets, also through views, the names of those."""
    found = {}
    for name in names:
        read, stack = set[str](), list(definition.outputs[name].inputs)
        while stack:
            if (each := stack.pop()) not in read:
                read.add(each)
                stack += definition.views.get(each, ())
        if not read.isdisjoint(bad):
            found[name] = read & bad
    return found


def listing_words(args: Args) -> list[str]:
    """The arguments with which `dbt ls` lists what this command selects."""
    words = [*option("--select", args.values(*_SELECT)), *option("--exclude", args.values("--exclude"))]
    words += [word for name in _BY_TYPE for word in option(name, args.values(name, name[:-1]))]
    words += [word for name in _FOR_LISTING if (value := args.value(name)) for word in (name, value)]
    return [*words, *project_words(args)]


def project_words(args: Args) -> list[str]:
    """The arguments with which another command sees the same project and target as this one."""
    values = {name: args.value(name) for name in _OF_PROJECT} | {"--target": args.value("--target", "-t")}
    return [word for name, value in values.items() if value for word in (name, value)]


def check_for_steps(args: Args) -> None:
    """Refuse the arguments that cannot be split over several commands."""
    if selects_for_itself(args) and (args.command not in _SELECTS_NODES or args.has("--inline", "--inline-direct")):
        raise ValueError(f"With this selection, every step would run all of `dbt {args.command}`. Use assets().")
    if selects_for_itself(args) and args.is_on("--favor-state"):
        raise ValueError(
            "With --favor-state, a model would read the state's table although an earlier step has just built its own. "
            "Leave it out, or use assets()."
        )


def with_full_refresh(args: Args) -> Args:
    if args.command not in ("build", "run", "seed"):
        raise ValueError(f"full_refresh has no meaning for `dbt {args.command}`. Take it out of the run's config.")
    return args.without("--full-refresh", "-f").plus("--full-refresh")


def _select_sources(args: Args, outputs: Iterable[Output]) -> Args:
    if args.command != "source freshness":
        return args
    sources = [source for output in outputs for source in output.sources]
    return args.plus(*option("--select", sources)) if sources else args.plus("--exclude", "source:*")


def _select(args: Args, definition: Definition, chosen: list[str], left_out: list[str], indirect: str) -> Args:
    # A singular test can have the same fqn as a model.
    excluded = [*definition.exclude.split(), *sorted(set(left_out).difference(chosen))]
    args = args.plus(*option("--select", chosen), *option("--exclude", excluded))
    return args if args.variable("--indirect-selection") else args.default("--indirect-selection", indirect)
