"""Leaves our own frames out of a tool's failure. rivers shows the whole traceback, and they explain nothing."""

from types import TracebackType

from rivers_integration_kit.errors import ToolError, causes


def trim(error: BaseException) -> None:
    """Any other error than a `ToolError` keeps all its frames, since it may be our own fault."""
    failures = [each for each in causes(error) if isinstance(each, ToolError)]
    # A plugin is known by its subclass of ToolError.
    ours = {"contextlib", _package(__name__), *(_package(type(each).__module__) for each in failures)}
    for each in reversed(failures):
        each.__traceback__ = _without(each.__traceback__, ours)
        if isinstance(cause := each.__cause__, ToolError) and not cause.__traceback__ and str(cause) in str(each):
            each.__cause__ = cause.__cause__  # it would only say the same again


def _without(traceback: TracebackType | None, packages: set[str]) -> TracebackType | None:
    kept = []
    while traceback:
        if _package(traceback.tb_frame.f_globals.get("__name__", "")) not in packages:
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _package(module: str) -> str:
    return module.partition(".")[0]
