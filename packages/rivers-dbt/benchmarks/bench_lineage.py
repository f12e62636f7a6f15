"""Column lineage beside dagster-dbt's, on the project whose folder is given, or is in `BENCH_DBT_PROJECT`.

The project must have its packages, its sources' tables, and a `profiles.yml` for a DuckDB file inside it. Both work on
a copy that `dbt parse` has seen. dagster-dbt traces only while it runs the models, so its time is what lineage adds to
that run. Ours is a whole process, dbt's compilation included. Each is timed once. The differences follow on stderr.
"""

import collections
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness import OURS, PEERS, measure, report

COMMAND = [Path(OURS).with_name("rivers-integrations"), "dbt", "lineage", "--run-queries", "--format", "json"]


def on_dagster(folder, *file):
    path = f"{Path(PEERS).parent}{os.pathsep}{os.environ['PATH']}"
    program = Path(__file__).with_name("lineage_on_dagster.py")
    return measure([PEERS, program, folder, *file], env={"PATH": path}, cwd=folder.parent).seconds


def race(folder):
    """The rows of times, and each side's parents of each column."""
    measure([Path(PEERS).with_name("dbt"), "parse"], cwd=folder)
    file = folder.with_name("dagster.json")
    plain, traced = on_dagster(folder), on_dagster(folder, file)
    rows = []
    for title in ("nothing cached", "cached"):
        ours = measure(COMMAND, cwd=folder)
        speedup = (traced - plain) / ours.seconds
        compared = f"Dagster adds {traced - plain:.1f} s to a run of {plain:.1f} s"
        rows.append(
            (f"Column lineage, {title}", f"{ours.seconds:.1f} s", compared, f"{speedup:.1f}x", "2x", speedup >= 2)
        )
    links = json.JSONDecoder().raw_decode(ours.output[ours.output.index("{\n") :])[0]["links"]
    theirs = [(parent, column) for column, parents in json.loads(file.read_text()).items() for parent in parents]
    return rows, parents_of((each["from"], each["to"]) for each in links), parents_of(theirs)


def parents_of(links):
    found = collections.defaultdict(set)
    for parent, column in links:
        found[column.lower()].add(parent.lower())
    return dict(found)


def differences(ours, theirs):
    """The columns on which the two differ, by the kind of difference."""
    their_models = {column.rpartition(".")[0] for column in theirs}
    kinds = collections.defaultdict(list)
    for column in sorted(ours.keys() | theirs.keys()):
        mine, other = ours.get(column, set()), theirs.get(column, set())
        if column.rpartition(".")[0] not in their_models:
            kinds["Dagster traces nothing of the model"].append(column)
        elif mine != other:
            kind = "ours has more parents" if mine > other else "Dagster has parents that ours has not"
            kinds[kind].append(f"{column}: ours {sorted(mine - other)}, Dagster {sorted(other - mine)}")
    return kinds


def main(project):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(project, Path(scratch, "project")))
        shutil.rmtree(folder / "target", ignore_errors=True)  # a parse from another folder is of no use here
        rows, ours, theirs = race(folder)
    ratio = len(ours) / len(theirs)
    rows.append(("Columns traced", f"{len(ours):,}", f"Dagster {len(theirs):,}", f"{ratio:.2f}x", "1x", ratio >= 1))
    report([lambda: rows])
    for kind, columns in differences(ours, theirs).items():
        print(f"{len(columns)} columns: {kind}", *columns, sep="\n  ", file=sys.stderr)


if __name__ == "__main__":
    if project := sys.argv.pop() if sys.argv[1:] else os.environ.get("BENCH_DBT_PROJECT"):
        main(project)
    else:
        print("bench_lineage.py measures nothing without a dbt project's folder.", file=sys.stderr)
