"""dbt v2 through rivers-dbt, beside the bare command, the integration that rivers bundles, and dagster-dbt.

Run it where v2 is the installed dbt. The others get the same program. Each time is a whole process with one run, on a
project that `dbt parse` has seen. Beside the bare command, it is the run alone: without starting Python and rivers.
Only ours fetches columns.
"""

import os
import re
import statistics
import sys
import time
from pathlib import Path

from bench_dbt import CONTENDERS, EACH, HERE, SCRATCH, compile_ours, copy_of, row
from dbt_shapes import write_project
from harness import REPEATS, measure, report

DBT = str(Path(sys.executable).with_name("dbt"))
BARE = "bare `dbt build`"
os.environ["DBT_DISABLE_VERSION_CHECK"] = "1"


def build(who, folder):
    """The seconds of the process, and of its run."""
    if who == BARE:
        seconds = measure([DBT, "build"], cwd=folder).seconds
        return seconds, seconds
    python, program, env = CONTENDERS[who]
    env = env if python == sys.executable else env | {"DBT_EXECUTABLE": DBT}
    started = time.time()
    output = measure([python, HERE / program, folder, "all", "1"], env=env, cwd=folder.parent).output
    began, ended = (float(re.search(rf"^{word} (\S+)$", output, re.M)[1]) for word in ("began", "ended"))
    return ended - started, ended - began


def race(models, repeats=REPEATS):
    project = Path(SCRATCH.name, str(models))
    write_project(project, models)
    measure([DBT, "parse"], cwd=project)
    rounds = {who: [] for who in ("ours", EACH, BARE, "bundled", "Dagster")}
    for _ in range(repeats):
        for who, times in rounds.items():
            with copy_of(project) as folder:
                times.append(build(who, folder))
    whole, run = ({who: statistics.median(one[at] for one in times) for who, times in rounds.items()} for at in (0, 1))
    title, added, allowed = f"dbt v2, {models:,} models", run["ours"] - run[BARE], max(1, run[BARE] / 10)
    bare = f"{BARE} {run[BARE]:.2f} s"
    yield f"{title}, the run", f"{run['ours']:.2f} s", bare, f"{added:+.2f} s", f"+{allowed:.1f} s", added <= allowed
    yield row(title, {who: whole[who] for who in ("ours", "bundled")}, 1)
    yield row(title, {who: whole[who] for who in ("ours", "Dagster")}, 2)
    yield row(f"{title}, {EACH}", {"ours": whole[EACH], "Dagster": whole["Dagster"]}, 1.5)


def small():
    return race(10)


def medium():
    return race(200)


def large():
    """Once each, since it takes minutes."""
    return race(2000, repeats=1)


if __name__ == "__main__":
    with SCRATCH:
        compile_ours()
        report([small, medium, large])
