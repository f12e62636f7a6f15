"""The flags that make each engine report in the way that we read, and put its files where we look."""

import re
from pathlib import PurePath

from rivers_dbt.plan.args import Args

_NO_TARGET_PATH = ("clean", "debug", "deps", "init")
_RUNS_NODES = ("build", "clone", "compile", "retry", "run", "seed", "show", "snapshot", "source freshness", "test")
_LOG_VARIABLE = re.compile(r"DBT_(ENGINE_)?LOG_(LEVEL|FORMAT)(_FILE)?")


def for_worker(args: Args, target_path: PurePath, *, keep_artifacts: bool) -> Args:
    """It reports through a callback."""
    if not args.command:
        return args
    args = _with_paths(args, target_path, keep_artifacts, no_log="none")
    if not keep_artifacts and not args.has("--write-json", "--no-write-json"):
        args = args.plus("--no-write-json")
    return args.plus("--log-level", "none")


def for_v1(args: Args, target_path: PurePath, *, keep_artifacts: bool) -> Args:
    """Its results are debug events, and its manifest says which test belongs to which model."""
    if not args.command:
        return args
    args = _with_paths(args, target_path, keep_artifacts, no_log="none").without("--write-json", "--no-write-json")
    args = args.default("--log-format-file", args.value("--log-format-file") or "debug")
    return args.plus("--write-json", "--no-quiet", "--log-level", "debug", "--log-format", "json")


def for_v2(args: Args, target_path: PurePath, *, keep_artifacts: bool, debug: bool) -> Args:
    """It refuses v1's values for the log, even in a variable that a flag overrides."""
    if args.command:
        form = (args.value("--log-format-file") or "debug").replace("debug", "text")
        args = _with_paths(args, target_path, keep_artifacts, no_log="off")
        args = args.without("--write-json", "--no-write-json", "--log-format-file")
        args = args.plus("--show", "schedule", "nodes") if args.command in _RUNS_NODES else args
        args = args.plus("--write-json", "--no-quiet", "--log-format", "otel", "--log-format-file", form)
        args = args.plus("--log-level", "debug" if debug else "info")
    env = {name: value for name, value in args.env.items() if not _LOG_VARIABLE.fullmatch(name)}
    # With RUST_BACKTRACE, each error of a model would take a second, and end in a list of unknown frames.
    return Args(args.words, {"RUST_LIB_BACKTRACE": "0", **env})


def _with_paths(args: Args, target_path: PurePath, keep_artifacts: bool, *, no_log: str) -> Args:
    if args.command not in _NO_TARGET_PATH:
        args = args.plus("--target-path", str(target_path))
    level = args.value("--log-level-file") or ("debug" if keep_artifacts or args.value("--log-path") else "none")
    args = args.without("--log-level-file").plus("--log-level-file", no_log if level in ("none", "off") else level)
    return args.default("--log-path", args.value("--log-path") or target_path)
