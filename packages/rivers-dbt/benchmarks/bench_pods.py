"""The CPU time of a step's pod: `rivers execute-step`, with an empty home and temporary folder. Linux only."""

import contextlib
import os
import tempfile
import time
import uuid
from pathlib import Path

import rivers as rs
from dbt_shapes import name, write_project
from harness import OURS, measure, report, side_by_side

from rivers_integration_kit.testing import postgres_server
from rivers_integration_kit.testing.control_plane import storage_server

BIN = Path(OURS).parent
os.environ["RIVERS_CODE_LOCATION_ID"] = "bench"

PLAIN = """
import rivers as rs
@rs.Asset
def plain():
    return rs.Materialization()
"""
WITHOUT_DBT = PLAIN + "repo = rs.CodeRepository([plain])"
WITH_DBT = f"""{PLAIN}
from rivers_dbt import DbtProject, DbtResource
project = DbtProject(".", profiles_dir=".")
project.prepare(if_stale=True)
repo = rs.CodeRepository([plain, *project.model_assets()], resources={{"dbt": DbtResource(project_dir=project)}})
"""
# As a container's first process does, this adopts the orphans, so that their time counts too.
TIMED = """
import contextlib, ctypes, os, subprocess, sys
ctypes.CDLL(None).prctl(36, 1)
subprocess.run(sys.argv[1:], check=True)
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
print(os.times().children_user + os.times().children_system)
"""


class Image:
    def __init__(self, folder, endpoint):
        self.folder, self.endpoint, self.storage = folder, endpoint, rs.Storage.connect(endpoint)
        (folder / "with_dbt.py").write_text(WITH_DBT)
        (folder / "without_dbt.py").write_text(WITHOUT_DBT)
        register = f"import rivers, with_dbt; with_dbt.repo.resolve(rivers.Storage.connect({endpoint!r}))"
        self.cpu([OURS, "-c", register])

    def cpu(self, command, **env):
        with tempfile.TemporaryDirectory() as empty:
            env = {"HOME": empty, "TMPDIR": empty, "XDG_CACHE_HOME": empty, "DB_HOST": "127.0.0.1", **env}
            return float(measure([OURS, "-S", "-c", TIMED, *command], env=env, cwd=self.folder).output.split()[-1])

    def pod(self, module, step, **env):
        run_id = str(uuid.uuid4())
        self.storage._create_run(run_id, "", "Started", time.time_ns(), node_names=[step])
        command = [BIN / "rivers", "execute-step", module, f"--run-id={run_id}", f"--step-key={step}"]
        seconds = self.cpu(command, RIVERS_STEP_POD="1", RIVERS_SURREAL_ENDPOINT=self.endpoint, **env)
        assert "Materialization" in [event.event_type for event in self.storage.get_events_for_run(run_id)]
        return seconds


@contextlib.contextmanager
def image_of(models):
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as state,
        postgres_server() as server,
        storage_server(Path(state)) as endpoint,
    ):
        target = {"type": "postgres", "host": "{{ env_var('DB_HOST') }}", "port": server.port, "schema": "public"}
        target |= {"user": server.user, "password": server.password, "dbname": server.database}
        write_project(Path(folder), models, target=target)
        yield Image(Path(folder), endpoint)


def one_model(models):
    with image_of(models) as image:
        bare = [BIN / "dbt", "build", "--select", name(0), "--target-path", "bare"]
        image.cpu(bare)  # so that it too starts from a parsed project
        took = side_by_side(
            {
                "ours": lambda: image.pod("with_dbt", name(0)),
                "rivers": lambda: image.pod("without_dbt", "plain"),
                "dbt": lambda: image.cpu(bare),
            }
        )
    ratio = took["ours"] / (took["rivers"] + took["dbt"])
    parts = f"rivers {took['rivers']:.2f} s + dbt {took['dbt']:.2f} s"
    work = f"CPU of a pod for one model of {models}"
    return [(work, f"{took['ours']:.2f} s", parts, f"{ratio:.2f}x", "at most 1.15x", ratio <= 1.15)]


def small_project():
    return one_model(20)


def large_project():
    return one_model(500)


def no_dbt():
    with image_of(500) as image:
        took = side_by_side(
            {
                "the same": lambda: image.pod("with_dbt", "plain"),
                "another": lambda: image.pod("with_dbt", "plain", DB_HOST="localhost"),
                "without": lambda: image.pod("without_dbt", "plain"),
            },
            repeats=7,
        )
    for host in ("the same", "another"):
        work, more = f"CPU of a pod that runs no dbt, 500 models, {host} host", took[host] - took["without"]
        without = f"no dbt in the definitions {took['without']:.2f} s"
        yield work, f"{took[host]:.2f} s", without, f"{more:+.2f} s", "under 0.3 s", more < 0.3


if __name__ == "__main__":
    report([small_project, large_project, no_dbt])
