"""Asks a connector what it can read, and makes a dlt source of it."""

import dataclasses
import importlib.util
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rivers_integration_kit as kit
from rivers_airbyte.connectors.config import Config, GivenConfig, Json, secret_keys
from rivers_airbyte.connectors.protocol import Call, Connector
from rivers_airbyte.connectors.streams import choose
from rivers_airbyte.connectors.text_files import SPEC_TITLE, without_index
from rivers_airbyte.definition.connection import AirbyteStream, snake_case
from rivers_airbyte.definition.outputs import listed
from rivers_airbyte.errors import INSTALL_DLT
from rivers_airbyte.run.worker_cache import fetch_once

if TYPE_CHECKING:
    from dlt.extract import DltSource


def connector_source(
    command: str | Path | Sequence[str | Path],
    config: GivenConfig,
    streams: Iterable[str | AirbyteStream] | None = None,
    *,
    name: str | None = None,
    env: Mapping[str, Any] | None = None,
    timeout: float | None = None,
    idle_timeout: float | None = None,
    on_config: Callable[[Json], object] | None = None,
    keep_repeats: Iterable[str] = (),
) -> "DltSource":
    """An Airbyte source connector as a dlt source, with a resource for each stream.

    This call runs the connector's `spec` and `discover`. Each extraction runs one `read` of the selected resources.

    Args:
        command: The connector's program, or a list of it and its first arguments. It must be able to read this user's
            temporary files, which a container cannot by itself.
        config: The connector's settings. They may hold `SecretStr` values and `${VAR}` references. These, and what
            the connector's spec calls secret, are masked. The connector gets a private file, which is removed
            afterwards. A function that returns the settings is asked before each run of the connector.
        streams: Names, or `AirbyteStream` objects with a `sync_mode`, `cursor_field` or `primary_key`. The default is
            all streams. Each is incremental if it can be, and then deduplicated if it has a primary key.
        name: The source's name, under which dlt keeps its state. The default comes from the command's last word,
            such as `faker` for `source-faker`. It must be a Python identifier. Two configs in one pipeline need two.
        env: More variables for the connector, also with secrets and references.
        timeout: Seconds that one run of the connector may take.
        idle_timeout: Seconds that it may be silent.
        on_config: Gets the new settings when the connector changes them, as it does with a single-use refresh token.
            Store that here, and read it back in a `config` function. Until the main process ends, later calls get the
            change by themselves.
        keep_repeats: Streams whose incremental append takes all that the connector sends, even if it came before.

    Raises:
        AirbyteError: The connector failed.
        ValueError: It has no such stream, or cannot sync it in that mode.
    """
    if not importlib.util.find_spec("dlt"):
        raise ImportError(f"connector_source needs dlt: {INSTALL_DLT}")
    from rivers_airbyte.connectors.source import build_source

    words = [os.fspath(word) for word in ([command] if isinstance(command, str | Path) else command)]
    if not words or not (isinstance(config, Mapping) or callable(config)):
        raise ValueError("connector_source takes a connector's command, and its config as a dict.")
    connector = Connector(words, config, env or {}, timeout, idle_timeout, on_config)
    key = (words, Config(config, (), kit.Masker()).given, kit.resolve(connector.env, kit.Masker()))
    found = json.loads(fetch_once(key, lambda: json.dumps(_discover(connector))))
    # Without a version: under a new name, an upgraded connector would lose its state and append all rows again.
    program = Path(re.split("[:@=]", Path(words[-1]).name)[0]).stem
    name = name or snake_case(program).removeprefix("source_").strip("_")
    chosen = choose(found["streams"], [streams] if isinstance(streams, str) else streams, listed(keep_repeats))
    connector = dataclasses.replace(connector, secret_keys=found["secret_keys"], title=found["title"])
    return build_source(name, connector, chosen)


def _discover(connector: Connector) -> Json:
    # The spec comes first, since it says which values must be masked in whatever `discover` prints.
    spec = _answer(Call(connector, "spec"), "spec")
    keys, title = sorted(set(secret_keys(spec))), spec.get("connectionSpecification", {}).get("title")
    adapt = without_index if title == SPEC_TITLE else dict
    catalog = _answer(Call(dataclasses.replace(connector, secret_keys=keys), "discover", adapt=adapt), "catalog")
    return {"secret_keys": keys, "title": title, "streams": catalog["streams"]}


def _answer(call: Call, kind: str) -> Json:
    answers: list[Json] = [message[kind] for message in call.messages() if message["type"] == kind.upper()]
    if not answers:
        raise call.failure(f"sent no {kind}, so it may not be an Airbyte source connector")
    return answers[-1]
