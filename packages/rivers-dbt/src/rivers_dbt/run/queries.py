"""Runs a dbt command for our own information. It reads no table, and only its warnings are logged."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import ReportOptions
from rivers_dbt.errors import DbtError
from rivers_dbt.results.events import Log
from rivers_dbt.run.command import Command
from rivers_dbt.run.launch import decoder_for, launch
from rivers_dbt.run.settings import Settings
from rivers_dbt.run.transcript import LOG

_LAST_LINES = 20


class Answer(NamedTuple):
    """`lines` are as dbt wrote them, and `warnings` are masked."""

    lines: list[str]
    warnings: list[str]
    target_path: Path


@contextlib.contextmanager
def query(
    words: Sequence[str],
    settings: Settings,
    *,
    about: str = "",
    partition: kit.Partition | None = None,
    manifest: Path | None = None,
) -> Iterator[Answer]:
    """The command's artifacts last as long as the block. `about` goes into the `DbtError` that a failure raises."""
    masker = kit.Masker()
    with kit.private_dir() as scratch:
        command = Command(settings, words, partition, masker, kept=None, scratch=scratch, last_run=b"")
        request = dataclasses.replace(command.request(command.args, ReportOptions()), manifest=manifest)
        decode = decoder_for(request)
        with command.locks((), LOG, hooks=False), launch(request, masker) as process:
            logs = [event for line in process for event in decode(line.raw) if isinstance(event, Log)]
        if process.returncode:
            said = [log.message for log in logs if log.level == "error"] or [log.message for log in logs]
            reason = "\n".join(dict.fromkeys(said[-_LAST_LINES:]))
            subject = about and f" for `{about}`"
            raise DbtError(
                masker.mask(f"dbt {words[0]} failed with exit code {process.returncode}{subject}:\n{reason}")
            )
        warnings = dict.fromkeys(masker.mask(log.message) for log in logs if log.level == "warn")
        yield Answer([line for log in logs for line in log.message.split("\n")], list(warnings), scratch)
