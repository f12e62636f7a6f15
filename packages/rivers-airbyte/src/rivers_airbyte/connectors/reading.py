"""One `read` of a connector: its records in batches, and then the state that covers them."""

import contextlib
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace

from rivers_airbyte.connectors.config import Json
from rivers_airbyte.connectors.deduplication import Deduplicator
from rivers_airbyte.connectors.protocol import Call, Connector
from rivers_airbyte.connectors.repeats import Repeats
from rivers_airbyte.connectors.streams import Chosen
from rivers_airbyte.connectors.text_files import SPEC_TITLE, STRICT_ENV, TextFile
from rivers_airbyte.definition.connection import StreamKey
from rivers_airbyte.errors import AirbyteError

_BATCH = 1000


@dataclass(frozen=True)
class Rows:
    resource: str
    rows: list[Json]


@dataclass(frozen=True)
class State:
    """The connector's last state message, and for an append what `Repeats` remembers."""

    message: Json | None
    loaded: Json | None = None


@dataclass(frozen=True)
class Done:
    """The connector has ended well. Both fields are by the name of the resource."""

    counts: Mapping[str, int]
    states: Mapping[str, State]


def read(
    connector: Connector, every: Sequence[Chosen], selected: Sequence[Chosen], stored: Mapping[str, State]
) -> Generator[Rows | Done, None, None]:
    """Read the selected streams in one process. `stored` is by the name of the resource."""
    saved = {resource: state.message for resource, state in stored.items() if state.message}
    by_key = {each.stream.key: each for each in selected}
    resuming = [each for each in selected if each.incremental]
    left_out = [each.stream.label for each in every if each.incremental and each.stream.key not in by_key]
    if resuming and left_out and any(map(_is_shared, saved.values())):
        raise _cannot_split(left_out)
    files = {"catalog": {"streams": [each.configured() for each in selected]}}
    text_file = TextFile(selected[0].columns) if connector.title == SPEC_TITLE else None
    if text_file:
        connector = replace(connector, env={**STRICT_ENV, **connector.env})
    call = Call(
        connector, "read", files | _state_file(resuming, saved), adapt=text_file.configure if text_file else dict
    )

    counts = dict.fromkeys((each.resource for each in selected), 0)
    merged = {each.resource for each in selected if each.disposition == "merge"}
    states = {each.resource: saved[each.resource] for each in resuming if each.resource in saved}
    statuses: dict[StreamKey, str] = {}
    heard: set[StreamKey] = set()
    batches: dict[str, list[Json]] = {}
    held = 0
    with contextlib.ExitStack() as opened:
        newest = opened.enter_context(contextlib.closing(Deduplicator()))
        repeats: dict[str, Repeats] = {}
        for each in resuming:
            if each.disposition == "append":
                earlier = stored[each.resource].loaded if each.resource in stored else None
                own = Repeats(each, earlier, saved.get(each.resource))
                repeats[each.resource] = opened.enter_context(contextlib.closing(own))
        for message in opened.enter_context(contextlib.closing(call.messages())):
            if message["type"] == "RECORD":
                record = message["record"]
                key = record.get("namespace") or None, record["stream"]
                if chosen := _find(key, by_key):
                    heard.add(chosen.stream.key)
                    if text_file:
                        text_file.restore(record["data"])
                    if chosen.resource in merged and not newest.admit(chosen, record["data"]):
                        continue
                    if chosen.resource in repeats and not repeats[chosen.resource].admit(record["data"]):
                        continue
                    counts[chosen.resource] += 1
                    batches.setdefault(chosen.resource, []).append(record["data"])
                    if (held := held + 1) == _BATCH:
                        yield from (Rows(*batch) for batch in batches.items())
                        batches, held = {}, 0
            elif message["type"] == "STATE" and _is_shared(state := message["state"]):
                if resuming and left_out:
                    raise _cannot_split(left_out)
                states |= {each.resource: state for each in resuming}
                heard |= by_key.keys()
            elif message["type"] == "STATE":
                if chosen := _find(_key(message["state"]["stream"]), by_key):
                    heard.add(chosen.stream.key)
                    if chosen.incremental:
                        states[chosen.resource] = message["state"]
            elif message["type"] == "TRACE" and (status := message["trace"].get("stream_status")):
                chosen = _find(_key(status), by_key)
                key = chosen.stream.key if chosen else _key(status)
                # A rate limit says RUNNING, also when a child stream reads its finished parent again.
                if status["status"] in ("COMPLETE", "INCOMPLETE") or key not in statuses:
                    statuses[key] = status["status"]
        loaded = {name: repeats[name].remembered(states.get(name)) for name in repeats}
    yield from (Rows(*batch) for batch in batches.items())

    # Exit code 0 is not a connector's word for a stream. An old one sends no statuses, so its records and states are.
    complete = {key for key, status in statuses.items() if status == "COMPLETE"} if statuses else heard
    if unfinished := [each.stream.label for key, each in by_key.items() if key not in complete]:
        raise call.failure(f"did not say that it completed {', '.join(unfinished)}")
    yield Done(counts, {name: State(states.get(name), loaded.get(name)) for name in [*states, *loaded]})


def _find(key: StreamKey, streams: Mapping[StreamKey, Chosen]) -> Chosen | None:
    """Some connectors put a namespace on their messages and not in their catalog, or the other way round."""
    if key in streams:
        return streams[key]
    named = [each for (namespace, name), each in streams.items() if name == key[1] and None in (namespace, key[0])]
    if len(named) > 1:
        raise AirbyteError(f"The connector sent a message about {key[1]} without saying in which namespace.")
    return next(iter(named), None)


def _key(holder: Json) -> StreamKey:
    descriptor = holder["stream_descriptor"]
    return descriptor.get("namespace") or None, descriptor["name"]


def _is_shared(state: Json) -> bool:
    """One state for all streams, such as the position in a database's change log."""
    return state.get("type") != "STREAM"


def _cannot_split(left_out: Sequence[str]) -> AirbyteError:
    return AirbyteError(
        "This connector keeps one state for all its streams, so reading only some would skip rows of the others. "
        f"Also select: {', '.join(left_out)}"
    )


def _state_file(streams: Sequence[Chosen], saved: Mapping[str, Json]) -> Json:
    """Each resource has its own copy of a shared state. One without a copy is new or was dropped, and starts again."""
    states = {each.stream.key: saved[each.resource] for each in streams if each.resource in saved}
    shared = next(filter(_is_shared, states.values()), None)
    if not shared:
        return {"state": list(states.values())} if states else {}
    if any(state != shared for state in states.values()):
        raise AirbyteError(
            "The streams stand at different places in the connector's shared state, so one was left out of earlier "
            'runs. Load once with refresh="drop_resources".'
        )
    if shared.get("type") != "GLOBAL":
        if len(states) == len(streams):
            return {"state": shared["data"]}
        # This kind of state cannot be taken apart, so every stream starts again.
        if doubled := [
            each.stream.label for each in streams if each.resource in saved and each.disposition == "append"
        ]:
            raise AirbyteError(
                "The connector keeps one state for all its streams, and one of them is new or was dropped. Starting "
                f'again would repeat the rows of {", ".join(doubled)}. Load once with refresh="drop_resources".'
            )
        return {}
    kept = [state for state in shared["global"].get("stream_states", ()) if _key(state) in states]
    return {"state": [shared | {"global": shared["global"] | {"stream_states": kept}}]}
