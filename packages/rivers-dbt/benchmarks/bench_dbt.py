"""dbt through rivers-dbt, beside the integration that rivers bundles and dagster-dbt.

Cold is a whole process, up to the end of its first run, on a project that `dbt parse` has seen and with no cache of
ours. Warm is its second run. Ours is one step, unless the row names `model_assets()`. The peers are always one step.
The rows `patches` and `project` (the one in `BENCH_DBT_PROJECT`) run only when they are named.
"""

import compileall
import contextlib
import functools
import importlib.util
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from dbt_shapes import write_project
from harness import OURS, PEERS, REPEATS, measure, report, side_by_side

from rivers_integration_kit.testing.servers import postgres_server

HERE = Path(__file__).parent
SCRATCH = tempfile.TemporaryDirectory(prefix="bench-dbt-")
EACH = "`model_assets()`"
CONTENDERS = {
    "ours": (OURS, "dbt_on_rivers.py", {}),
    EACH: (OURS, "dbt_on_rivers.py", {"BENCH_FORM": "each"}),
    "ours without patches": (OURS, "dbt_on_rivers.py", {"RIVERS_DBT_PATCHES": "0"}),
    "bundled": (PEERS, "dbt_on_rivers.py", {"RIVERS_INTEGRATIONS_DISABLE": "*"}),
    "Dagster": (PEERS, "dbt_on_dagster.py", {}),
}
DBT = Path(PEERS).with_name("dbt")
ABOUT_DBT = "import os, dbt.version as v; print(v.__version__, os.path.exists(v.__cached__))"


def check_fairness():
    ours, peers = (measure([python, "-c", ABOUT_DBT]).output.split() for python in (OURS, PEERS))
    if ours[0] != peers[0]:
        raise SystemExit(f"We have dbt-core {ours[0]}, and the peers {peers[0]}. Install the same for both.")
    if "False" in (ours[1], peers[1]):
        raise SystemExit("dbt has no bytecode, which flatters a warm server. Run compileall on both environments.")
    compile_ours()


def compile_ours():
    for package in ("rivers_dbt", "rivers_integration_kit"):  # as an installer does, but not for an editable package
        compileall.compile_dir(importlib.util.find_spec(package).submodule_search_locations[0], quiet=1)


@functools.cache
def parsed(models, **shape):
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    write_project(folder, models, **shape)
    measure([DBT, "parse"], cwd=folder)
    return folder


@contextlib.contextmanager
def copy_of(project):
    """So that nobody finds another's tables or caches."""
    with tempfile.TemporaryDirectory(dir=SCRATCH.name) as folder:
        yield Path(shutil.copytree(project, Path(folder, "project")))


def run(who, folder, work, runs, memory=None):
    python, program, env = CONTENDERS[who]
    path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    command = [python, HERE / program, folder, work, str(runs)]
    return measure(command, env={"PATH": path, **env}, cwd=folder.parent, memory=memory)


def seconds_of_each_run(who, project, work, runs):
    with copy_of(project) as folder:
        started = time.time()
        ends = [float(end) for end in re.findall(r"^ended (\S+)$", run(who, folder, work, runs).output, re.M)]
    assert len(ends) == runs
    return [end - start for start, end in zip([started, *ends], ends, strict=False)]


def row(work, seconds, target):
    """Ours against the fastest of the others. Without a target, it must only be no slower."""
    others = {who: value for who, value in seconds.items() if who != "ours"}
    speedup = min(others.values()) / seconds["ours"]
    compared = ", ".join(f"{who} {value:.2f} s" for who, value in others.items())
    goal = f"{target}x" if target else "none"
    return work, f"{seconds['ours']:.2f} s", compared, f"{speedup:.1f}x", goal, speedup >= (target or 1)


def race(title, project, work, targets, peers=("bundled", "Dagster"), before=lambda: None, each=(), within=None):
    """`targets` has one entry for each run of a process: cold, and perhaps warm. `each` has those of `model_assets()`.

    `within` is how many times as long as our one step that may take.
    """
    times = {who: [] for who in ("ours", *([EACH] if each else []), *peers)}
    for _ in range(REPEATS):
        for who, rounds in times.items():
            before()
            rounds.append(seconds_of_each_run(who, project, work, len(each if who == EACH else targets)))
    for place, (kind, target) in enumerate(zip(("cold", "warm"), targets, strict=False)):
        medians = {who: statistics.median(one[place] for one in all_) for who, all_ in times.items() if all_[0][place:]}
        steps = medians.pop(EACH, None)
        yield row(f"{title}, {kind}", medians, target)
        if steps:
            yield row(f"{title}, {kind}, {EACH}", medians | {"ours": steps}, each[place])
            if within:
                yield beside_one_step(f"{title}, {kind}", steps, medians["ours"], "s", within)


def beside_one_step(title, steps, one_step, unit, most):
    ratio, compared = steps / one_step, f"our `assets()` {one_step:.1f} {unit}"
    return f"{title}, {EACH}", f"{steps:.1f} {unit}", compared, f"{ratio:.2f}x", f"at most {most}x", ratio <= most


def small():
    return race("10 models", parsed(10), "all", (2, 4), each=(2,))


def medium():
    return race("200 models", parsed(200), "all", (2,), each=(2,), within=1.2)


def one_of_many():
    return race("1 model of 2,000", parsed(2000), "one", (2.5, 5), each=(2.5,))


def large():
    """Once each, since it takes minutes. Sampling the memory slows both alike."""

    def build(who):
        with copy_of(parsed(2000)) as folder:
            return run(who, folder, "all", 1, "tree")

    steps, one_step = build(EACH), build("ours")
    yield beside_one_step("2,000 models", steps.seconds, one_step.seconds, "s", 1.3)
    yield beside_one_step("Memory of all processes, 2,000 models", steps.peak_mb, one_step.peak_mb, "MB", 1.3)


def deep():
    return race("100 models in 50 layers", parsed(100, layers=50), "all", (None,), ["bundled"], each=(None,))


def selections():
    def load(who, folder):
        return run(who, folder, "selections", 0).seconds

    def load_afresh(who):
        with copy_of(parsed(2000)) as folder:
            return load(who, folder)

    title = "Three definitions with selections over 2,000 models"
    afresh = side_by_side({who: functools.partial(load_afresh, who) for who in ("ours", "Dagster")})
    yield row(f"{title}, nothing cached", afresh, 1.3)
    with copy_of(parsed(2000)) as mine, copy_of(parsed(2000)) as theirs:
        loads = {"ours": lambda: load("ours", mine), "bundled": lambda: load("bundled", theirs)}
        side_by_side(loads, repeats=1)
        yield row(f"{title}, cached", side_by_side(loads, repeats=max(REPEATS, 3)), 1)


def memory():
    def peak(who, project, work, runs, scope):
        with copy_of(project) as folder:
            return run(who, folder, work, runs, scope).peak_mb

    ours, bundled = (peak(who, parsed(2000), "all", 0, "own") for who in ("ours", "bundled"))
    compared = f"bundled {bundled:.0f} MB"
    yield "Memory, defining 2,000 models", f"{ours:.0f} MB", compared, f"{ours / bundled:.0%}", "100%", ours <= bundled

    idle = measure([PEERS, "-c", "import time, dbt.cli.main; time.sleep(0.5)"], memory="tree").peak_mb
    for title, models, work in (("10 models", 10, "all"), ("1 model of 2,000", 2000, "one")):
        ours, plain = (peak(who, parsed(models), work, 1, "tree") for who in ("ours", "bundled"))
        compared = f"rivers with plain dbt {plain:.0f} MB, plus an idle interpreter with dbt {idle:.0f} MB"
        share = ours / (plain + idle)
        yield f"Memory of all processes, {title}", f"{ours:.0f} MB", compared, f"{share:.0%}", "100%", share <= 1


def shapes():
    for title, shape in (
        ("wide (1 layer)", {"layers": 1}),
        ("macro-heavy (1,000 macros, called 10 deep)", {"macros": 1000}),
    ):
        yield from race(f"100 models, {title}", parsed(100, **shape), "all", (None,), peers=["bundled"])


@contextlib.contextmanager
def postgres_target():
    """The target's settings, and a function that empties it."""
    with postgres_server() as server:
        login = {key: getattr(server, key) for key in ("host", "port", "user", "password")}
        target = (*login.items(), ("type", "postgres"), ("dbname", server.database), ("schema", "bench"))
        yield target, functools.partial(server.sql, "drop schema if exists bench cascade")


def postgres():
    with postgres_target() as (target, empty):
        for models, targets in ((10, (None, None)), (200, (None,))):
            project = parsed(models, target=target)
            yield from race(f"{models} models on PostgreSQL", project, "all", targets, ["bundled"], empty)


def slow_warehouse():
    with postgres_target() as (target, empty):
        project = parsed(36, layers=3, seconds=1, target=(*target, ("threads", 12)))
        title = "3 layers of 12 one-second models on PostgreSQL, 12 threads"
        yield from race(title, project, "all", (None,), ["bundled"], empty, each=(None,))


def project():
    """Any project with its packages installed, and a `profiles.yml` for a DuckDB file inside it."""
    with copy_of(Path(os.environ["BENCH_DBT_PROJECT"])) as folder:
        measure([DBT, "parse"], cwd=folder)
        yield from race(os.environ["BENCH_DBT_PROJECT"], folder, "all", (None,), ["bundled"], each=(None,))


def patches():
    peers = ["ours without patches"]
    yield from race("10 models", parsed(10), "all", (None, None), peers)
    yield from race("200 models", parsed(200), "all", (None,), peers)
    yield from race("1 model of 2,000", parsed(2000), "one", (None, None), peers)
    yield from race("500 models of 2,000", parsed(2000), "quarter", (None,), peers)


if __name__ == "__main__":
    with SCRATCH:
        check_fairness()
        rows = [small, medium, one_of_many, large, deep, selections, memory, shapes, postgres, slow_warehouse]
        report([*rows, patches, project] if sys.argv[1:] else rows)
