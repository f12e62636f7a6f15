"""The cost of the start-up hook, the journal and a step's records, and the runner's speed and memory."""

import shutil
import tempfile
import venv
from pathlib import Path

from harness import OURS, measure, report, side_by_side

KIT = Path(__file__).parent.parent

# One line in a hundred holds a secret.
RUNNER = """
import secrets, sys, time, rivers_integration_kit as kit
known = [secrets.token_urlsafe(12) + "@/!" for _ in range(50)]
tool = f'''
import sys
line = "2024-03-01 12:00:00 INF inserted %d rows into raw.trips in 3 secs [1,200 r/s] [48 kB]\\\\n"
block = "".join(line % n for n in range(99))
for n in range({int(sys.argv[1]) // 100}):
    sys.stdout.write(block + "connecting with " + {known}[n % 50] + "\\\\n")
'''
started = time.perf_counter()
masked = sum("***" in line.text for line in kit.Process([sys.executable, "-c", tool], masker=kit.Masker(known)))
assert masked == int(sys.argv[1]) // 100
print(int(sys.argv[1]) / (time.perf_counter() - started))
"""


# Every use of the journal goes through `History._call`, so that is what is timed.
JOURNAL = """
import sys, tempfile, time, rivers as rs, rivers_integration_kit as kit
from rivers_integration_kit.steps import history
outputs, earlier_runs, changed = map(int, sys.argv[1:])
spent = [0.0]
def timed(self, function, *args, plain=history.History._call):
    started = time.perf_counter()
    try:
        return plain(self, function, *args)
    finally:
        spent[0] += time.perf_counter() - started
history.History._call = timed
def body(context):
    with kit.Ledger(context, context.output_selection, title="") as ledger:
        yield from (ledger.written(name, changed=bool(changed)) for name in ledger.pending)
names = [f"table_{n}" for n in range(outputs)]
repo = rs.CodeRepository([kit.multi_asset(body, [rs.AssetDef(name) for name in names])])
repo.resolve(rs.Storage.embedded(tempfile.mkdtemp(dir=".")))
repo.materialize()
for run in range(earlier_runs):
    repo.materialize([names[run % outputs]])
spent[0] = 0.0
repo.materialize()
print("ms", spent[0] / outputs * 1000)
"""

# The same steps, with and without what they record for whoever is on call. It includes what rivers takes to store that.
ON_CALL = """
import sys, time, rivers as rs, rivers_integration_kit as kit
from rivers.testing import memory_storage
is_on, outputs = sys.argv[1] == "with", 1000
columns = [kit.Column(f"column_{n}", "bigint", "What it holds.") for n in range(8)]
def command(context, resource=None):
    with kit.Ledger(context, context.output_selection, title="") as ledger:
        for name in ledger.pending:
            if is_on:
                ledger.tested(name, [kit.TestResult("unique_id", "pass"), kit.TestResult("not_null_id", "pass")])
            yield ledger.written(name, {"rivers/schema": kit.column_schema(columns)}, columns=columns if is_on else ())
offers = [kit.Action("full_refresh", "Build it again."), kit.Action("test", "Test it.", "keeps")] if is_on else []
started = time.perf_counter()
tables = [rs.AssetDef(f"table_{n}") for n in range(outputs)]
repo = rs.CodeRepository(kit.shared_steps(tables, command, resource_key=None, offers=offers))
repo.resolve(memory_storage())
assert repo.materialize().success
print("ms", (time.perf_counter() - started) / outputs * 1000)
"""


def on_call():
    def ms(side):
        return lambda: float(measure([OURS, "-c", ON_CALL, side], env={"RUST_LOG": "off"}).output.rpartition("ms ")[2])

    each = side_by_side({side: ms(side) for side in ("with", "without")}, repeats=7)
    added = each["with"] - each["without"]
    work = "A step with its summary, column comparison and actions"
    # 0.5 ms is 3% of our fastest row for each table, which is 200 models on dbt v2.
    yield work, f"{each['with']:.2f} ms", f"without {each['without']:.2f} ms", f"{added:+.2f} ms", "0.5 ms", added < 0.5


def journal():
    for changed, what in ((1, "written"), (0, "found unchanged")):
        for runs in (0, 1000):
            with tempfile.TemporaryDirectory() as folder:
                command = [OURS, "-c", JOURNAL, "2000", str(runs), str(changed)]
                ms = float(measure(command, cwd=folder, env={"RUST_LOG": "off"}).output.rpartition("ms ")[2])
            work = f"The journal, for each of 2,000 outputs that are {what}, after {runs:,} other runs"
            yield work, f"{ms:.2f} ms", "", "", "under 2 ms", ms < 2


def start_up():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("with", "without"):
            venv.create(Path(folder, name), symlinks=True)
        [site] = Path(folder, "with").glob("lib/*/site-packages")
        shutil.copy(KIT / "startup/rivers_integration_kit.pth", site)
        shutil.copy(KIT / "src/_rivers_integrations.py", site)

        def start(name):
            return lambda: measure([Path(folder, name, "bin/python"), "-c", ""]).seconds * 1000

        ms = side_by_side({name: start(name) for name in ("with", "without")}, repeats=101)
    added = ms["with"] - ms["without"]
    yield (
        "Starting Python",
        f"{ms['with']:.1f} ms",
        f"no kit {ms['without']:.1f} ms",
        f"{added:+.1f} ms",
        "under 3 ms",
        added < 3,
    )


def runner():
    rate = side_by_side({"rate": lambda: float(measure([OURS, "-c", RUNNER, "1000000"]).output)})["rate"]
    yield "Masked lines a second, 50 secrets", f"{rate:,.0f}", "", "", "200,000", rate >= 200_000
    small, large = (measure([OURS, "-c", RUNNER, str(lines)], memory="own").peak_mb for lines in (100_000, 1_000_000))
    growth = large / small
    yield (
        "Memory at 1,000,000 lines",
        f"{large:.0f} MB",
        f"100,000 lines {small:.0f} MB",
        f"{growth:.2f}x",
        "flat",
        growth < 1.1,
    )


if __name__ == "__main__":
    report([start_up, runner, journal, on_call])
