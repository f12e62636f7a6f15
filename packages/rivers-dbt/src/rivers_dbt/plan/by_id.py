"""Names any number of nodes to dbt v2 with one selector.

v2 walks the whole graph for each selector, which takes seconds for a few hundred. `result:` takes the unique ids from a
`run_results.json` in the state folder instead, so we write one in which a status stands for a list of nodes.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rivers_dbt.plan.args import Args

_COMMANDS = ("build", "run", "seed", "snapshot", "test")
_CHOSEN, _LEFT_OUT = "skipped", "error"
_READS_STATE = re.compile(r"(state|result|source_status):")


class ById(NamedTuple):
    """A command whose words name no node, and the text of the `run_results.json` that does."""

    args: Args
    run_results: str


def has_state(args: Args) -> bool:
    return bool(args.value("--state") or args.value("--defer-state"))


def by_id(args: Args, ids: Mapping[str, Sequence[str]]) -> ById | None:
    """The same selection, unless it holds more than nodes. `ids` has the unique ids that each `pattern` matches."""
    chosen, excluded = args.values("--select"), args.values("--exclude")
    others = [word for word in excluded if word not in ids]
    if args.command not in _COMMANDS or not chosen or not set(chosen) <= ids.keys():
        return None
    if any(map(_READS_STATE.search, others)):
        return None
    blank = {"timing": [], "thread_id": "", "execution_time": 0, "adapter_response": {}}
    results = [
        {"unique_id": key, "status": status, **blank}
        for status, patterns in ((_CHOSEN, chosen), (_LEFT_OUT, excluded))
        for each in patterns
        for key in ids.get(each, ())
    ]
    artifact = {
        "metadata": dict.fromkeys(("dbt_schema_version", "dbt_version", "invocation_id"), "")
        | {"generated_at": "1970-01-01T00:00:00Z"},
        "args": dict.fromkeys(("command", "which"), args.command),
        "elapsed_time": 0,
        "results": results,
    }
    words = ("--select", f"result:{_CHOSEN}", "--exclude", f"result:{_LEFT_OUT}", *others)
    return ById(args.without_values("--select", "--exclude").plus(*words), json.dumps(artifact))
