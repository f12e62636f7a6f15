"""Runs a replication in a process that a test can stop: `sling_program.py JSON`."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
import rivers as rs
from sling_site import step

from rivers_integration_kit.testing import materialize, still_running
from rivers_sling import SlingConnection, SlingReplication, SlingResource


@contextlib.contextmanager
def started(config, connections, *, parallel=False, shared=False, env=None):
    """Yields the program, whose log is its `stderr`. `connections` has the URL of each by its name."""
    job = json.dumps([config, connections, parallel, shared])
    command = [sys.executable, __file__, job]
    program = psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {}))
    try:
        yield program
    finally:
        kill(family_of(program))
        program.stderr.close()
        program.wait()


def family_of(program):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [program, *program.children(recursive=True)]
    return []


def kill(processes):
    for process in still_running(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    config, connections, parallel, shared = json.loads(sys.argv[1])
    defined = SlingReplication(config)
    resource = SlingResource(connections=[SlingConnection(name=name, url=url) for name, url in connections.items()])
    executor = rs.Executor.parallel(2) if parallel or shared else rs.Executor.in_process()
    outcome = materialize(
        defined.stream_assets() if shared else [step(defined)], {"sling": resource}, executor=executor
    )
    sys.exit(not outcome.success)
