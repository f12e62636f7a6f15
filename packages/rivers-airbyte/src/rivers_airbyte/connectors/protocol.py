"""Starts a connector, and reads the messages of the Airbyte protocol from its output."""

import collections
import contextlib
import json
import logging
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rivers_integration_kit as kit
from rivers_airbyte.connectors.config import Config, GivenConfig, Json
from rivers_airbyte.connectors.numbers import ExactDecoder
from rivers_airbyte.errors import AirbyteError
from rivers_airbyte.run.api import LOG

LONGEST_MESSAGE = 64 << 20
_LEVELS = {"FATAL": logging.ERROR, "ERROR": logging.ERROR, "WARN": logging.WARNING, "INFO": logging.INFO}
_TAIL_LINES, _TAIL_WIDTH = 10, 1000


@dataclass(frozen=True, repr=False)
class Connector:
    """A connector, and its settings as the user gave them. `secret_keys` and `title` come from its spec."""

    command: Sequence[str]
    config: GivenConfig
    env: Mapping[str, Any]
    timeout: float | None
    idle_timeout: float | None
    on_config: Callable[[Json], object] | None
    secret_keys: Sequence[str] = ()
    title: str | None = None


@dataclass(repr=False)
class Call:
    """One run of a connector, such as `read`. Each of `files` becomes a private file and an option.

    `adapt` changes the config for this run only.
    """

    connector: Connector
    verb: str
    files: Mapping[str, Any] = field(default_factory=dict)
    masker: kit.Masker = field(default_factory=kit.Masker)
    adapt: Callable[[Json], Json] = dict

    def __post_init__(self) -> None:
        self._decoder = ExactDecoder()
        self._errors: list[str] = []
        # Not the process's own tail, which would put records into an error.
        self._last_words: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)

    def messages(self) -> Generator[Json, None, None]:
        """All but log lines and errors, which are handled here. Raises at the end if the connector failed."""
        connector, masker = self.connector, self.masker
        config, env = Config(connector.config, connector.secret_keys, masker), kit.resolve(connector.env, masker)
        with kit.private_dir() as folder:
            command = [*connector.command, self.verb]
            files = {"config": self.adapt(config.current), **self.files} if self.verb != "spec" else {}
            for option, content in files.items():
                command += [f"--{option}", _write_private(folder / f"{option}.json", content)]
            process = kit.Process(
                command,
                env=os.environ | env,
                masker=masker,
                timeout=connector.timeout,
                idle_timeout=connector.idle_timeout,
                max_line=LONGEST_MESSAGE,
            )
            try:
                with contextlib.closing(kit.interleave([process])) as lines:
                    for line in lines:
                        if (message := self._parse(line)) and not self._handle(message, config):
                            yield message
            except kit.ToolTimeout as error:
                error.args = ("\n".join([str(error).partition("\n")[0], *self._last_words]),)
                raise
            except kit.ToolError as error:
                raise AirbyteError(str(error)) from None
        if process.returncode or self._errors:
            raise self.failure(f"failed with exit code {process.returncode}")

    def failure(self, what: str) -> AirbyteError:
        reasons = dict.fromkeys(self._errors or self._last_words)
        name = Path(self.connector.command[0]).name
        return AirbyteError(self.masker.mask("\n".join([f"`{name} {self.verb}` {what}.", *reasons])))

    def _parse(self, line: kit.Line) -> Json | None:
        if not line.is_stderr and "{" in line.raw:
            try:
                message = self._decoder.decode(line.raw)
            except (ValueError, RecursionError):
                # The protocol lets other text through, but a damaged record would be a lost row.
                if '"RECORD"' in line.raw or '"record"' in line.raw[:100]:
                    limit = LONGEST_MESSAGE >> 20
                    raise self.failure(f"sent a record that is not JSON, too deep, or over {limit} MiB") from None
            else:
                if isinstance(message, dict) and "type" in message:
                    return message
        self._log(logging.INFO, line.raw)
        return None

    def _handle(self, message: Json, config: Config) -> bool:
        match message["type"]:
            case "LOG":
                self._log(_LEVELS.get(message["log"].get("level"), logging.DEBUG), message["log"].get("message", ""))
            case "TRACE" if error := message["trace"].get("error"):
                words = dict.fromkeys(filter(None, (error.get("message"), error.get("internal_message"))))
                stream = (error.get("stream_descriptor") or {}).get("name")
                self._errors.append(self._brief(f"{f'{stream}: ' if stream else ''}{' | '.join(words)}"))
            case "CONTROL" if update := message["control"].get("connectorConfig"):
                config.change(update["config"])
                if self.connector.on_config:
                    self.connector.on_config(config.current)
                else:
                    LOG.warning("The connector changed its config, perhaps a token. Use on_config to keep that.")
            case _:
                return False
        return True

    def _log(self, level: int, text: str) -> None:
        if text := self._brief(text):
            self._last_words.append(text)
            LOG.log(level, text)

    def _brief(self, text: str) -> str:
        return self.masker.mask(text).strip()[:_TAIL_WIDTH]


def _write_private(path: Path, content: Any) -> str:
    path.touch(0o600)
    path.write_text(json.dumps(content, default=str), "utf-8")
    return str(path)
