"""What the benchmarks share: timing whole processes side by side, and printing the table."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil

# Ours runs in this interpreter. `nox -s bench` installs the peers in an environment without our packages.
OURS = sys.executable
PEERS = os.environ.get("BENCH_PEERS_PYTHON", sys.executable)
REPEATS = int(os.environ.get("BENCH_REPEATS", "3"))


@dataclass(frozen=True)
class Measure:
    seconds: float
    peak_mb: float
    output: str


def measure(command, *, env=None, cwd=None, memory=None):
    """Run a command to its end, and fail when it fails.

    Args:
        command: The program and its arguments.
        env: Variables to add to this process's.
        cwd: The working directory.
        memory: "own" samples the resident size of that process, and "tree" the proportional size of it and its
            children. Sampling costs time, so take timings without it.
    """
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        child = psutil.Popen(command, env=os.environ | (env or {}), cwd=cwd, stdout=output, stderr=subprocess.STDOUT)
        peak = 0
        while memory and child.poll() is None:
            peak = max(peak, _memory(child, memory))
            time.sleep(0.05)
        child.communicate()
        seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    if child.returncode:
        raise SystemExit(f"{command} failed:\n{text[-4000:]}")
    return Measure(seconds, peak / 1e6, text)


def _memory(process, scope):
    try:
        if scope == "own":
            return process.memory_info().rss
        sizes = [member.memory_full_info() for member in (process, *process.children(recursive=True))]
        return sum(getattr(size, "pss", size.uss) for size in sizes)
    except psutil.Error:
        return 0


def side_by_side(contenders, repeats=REPEATS):
    """The median of what each named function returns. They take turns, so that a slow minute hits them all."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(repeats)]
    return {name: statistics.median(one[name] for one in rounds) for name in contenders}


def report(rows):
    """Print a Markdown table. Each function is run if the command line names it, or names none.

    A function returns or yields rows of (work, ours, compared with, result, target, whether the target is met).
    """
    known = {row.__name__: row for row in rows}
    if unknown := set(sys.argv[1:]) - set(known):
        raise SystemExit(f"No row {', '.join(unknown)}. There are: {', '.join(known)}")
    print("| Work | Ours | Compared with | Result | Target | Met |\n|---|---|---|---|---|---|", flush=True)
    for name in sys.argv[1:] or known:
        for *cells, met in known[name]():
            print(f"| {' | '.join(map(str, cells))} | {'yes' if met else '**no**'} |", flush=True)
