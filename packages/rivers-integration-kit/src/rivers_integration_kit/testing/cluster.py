"""Runs a repository under rivers' Kubernetes executor. This module plays the part of rivers' operator."""

import contextlib
import json
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import rivers as rs

from rivers_integration_kit.testing.control_plane import RIVERS_OBJECTS, control_plane, storage_server
from rivers_integration_kit.testing.kubelet import PODS, Api, Kubelet
from rivers_integration_kit.testing.stories import until

ISOLATED = "RIVERS_TEST_ISOLATED"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "ip", "openssl", "setpriv", "unshare")
_LOCATION = "RIVERS_CODE_LOCATION_ID"

_connecting = threading.Lock()


@contextlib.contextmanager
def running_cluster() -> Iterator["Cluster"]:
    if ISOLATED not in os.environ:
        raise RuntimeError("The cluster starts only under `python -m rivers_integration_kit.testing.isolated`.")
    with (
        tempfile.TemporaryDirectory() as folder,
        storage_server(Path(folder)) as endpoint,
        control_plane(Path(folder)) as api,
        (kubelet := Kubelet(api, Path(folder))).running(),
        mock.patch.dict(os.environ, {_LOCATION: ""}),  # to add a variable later would disturb threads that read them
    ):
        yield Cluster(api, kubelet, endpoint)


@dataclass(frozen=True)
class Cluster:
    """An API server, a kubelet and rivers' storage server. An image is a folder."""

    api: Api
    kubelet: Kubelet
    endpoint: str

    def build(self, image: Path, module: str, env: Mapping[str, str]) -> None:
        """Import the module while the image can still be written, as a Dockerfile's last step does."""
        self._python(image, f"import {module}", env, "rw")

    def deploy(self, image: Path, module: str, env: Mapping[str, str]) -> "Deployment":
        """Make the module's `repo` a new code location, with a graph, a journal and pools of its own."""
        name = f"code-{uuid.uuid4().hex[:8]}"
        resolve = f"import rivers, {module}; {module}.repo.resolve(storage=rivers.Storage.connect({self.endpoint!r}))"
        self._python(image, resolve, {**env, _LOCATION: name}, "ro")
        self.create("CodeLocation", name, {"image": str(image), "module": module, "env": _listed(env)})
        return Deployment(self, name, image, module, env, self._storage_of(name))

    def create(self, kind: str, name: str, spec: object) -> Any:
        body = {"apiVersion": "rivers.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        return self.api("POST", f"{RIVERS_OBJECTS}/{kind.lower()}s", body)

    def _storage_of(self, location: str) -> rs.Storage:
        with _connecting:
            os.environ[_LOCATION] = location  # rivers takes it from nowhere else
            try:
                return rs.Storage.connect(self.endpoint)
            finally:
                os.environ[_LOCATION] = ""

    def _python(self, image: Path, code: str, env: Mapping[str, str], access: str) -> None:
        with tempfile.TemporaryFile() as log:
            if self.kubelet.start("setup", image, ["python", "-c", code], env, log, access).wait():
                log.seek(0)
                raise RuntimeError(log.read().decode(errors="replace"))


@dataclass(frozen=True)
class Deployment:
    """A code location. Its `storage` has what rivers has recorded there."""

    cluster: Cluster
    name: str
    image: Path
    module: str
    env: Mapping[str, str]
    storage: rs.Storage

    def start(
        self,
        *selection: str,
        partition: str | None = None,
        action: str | None = None,
        config: dict[str, Any] | None = None,
    ) -> "PodRun":
        """Start a run of these assets, or of their `action`, and do not wait for it."""
        run_id = str(uuid.uuid4())
        self.storage._create_run(
            run_id, "", "NotStarted", time.time_ns(), node_names=[*selection], action=action, config=config
        )
        uid = self.cluster.create("Run", f"run-{run_id}", {})["metadata"]["uid"]
        args = [f"--target={','.join(selection)}", *([f"--partition-key={partition}"] if partition else [])]
        run = PodRun(self, run_id, uid, args)
        run.launch()
        return run


class PodRun:
    """A run, with a pod of its own and one for each step.

    Attributes:
        id: The run's id.
        pod: The name of the run's own pod.
    """

    def __init__(self, deployment: Deployment, run_id: str, uid: str, args: Sequence[str]) -> None:
        self.id, self.pod = run_id, ""
        self._deployment, self._cluster, self._uid, self._args = deployment, deployment.cluster, uid, args

    def launch(self) -> None:
        """Start the run's pod. A second one waits for the end of the first, and resumes the run, as after a crash."""
        until(lambda: not self.pod or self._cluster.kubelet.has_ended(self.pod))
        code, endpoint = self._deployment, self._cluster.endpoint
        args = ["execute", code.module, f"--run-id={self.id}", f"--surreal-endpoint={endpoint}"]
        args += [*self._args, *(["--resume"] if self.pod else [])]
        env = {
            **code.env,
            _LOCATION: code.name,
            "RIVERS_CODE_LOCATION_IMAGE": str(code.image),
            "RIVERS_CODE_LOCATION_NAME": code.name,
            "RIVERS_MODULE": code.module,
            "RIVERS_NAMESPACE": "default",
            "RIVERS_RUN_CR_NAME": f"run-{self.id}",
            "RIVERS_RUN_CR_UID": self._uid,
            "RIVERS_SURREAL_ENDPOINT": endpoint,
        }
        container = {"name": "step", "image": str(code.image), "command": ["rivers"], "args": args, "env": _listed(env)}
        pod = {"metadata": {"generateName": "run-"}, "spec": {"restartPolicy": "Never", "containers": [container]}}
        self.pod = self._cluster.api("POST", PODS, pod)["metadata"]["name"]

    def wait(self, seconds: float = 400) -> str:
        """Once all its pods have ended, the run's outcome: `Success`, `Failure` or `Cancelled`."""
        has_ended = self._cluster.kubelet.has_ended
        until(lambda: has_ended(self.pod) and all(map(has_ended, self.pods())), seconds)
        outcome = self._deployment.storage.kv_get(f"run_outcome:{self.id}")
        assert outcome, self.log(self.pod)
        return str(next(iter(json.loads(outcome))))

    def events(self, kind: str) -> dict[str, list[rs.StoredEvent]]:
        """By asset, the run's events of one kind, such as `Materialization` or `StepFailure`."""
        found: dict[str, list[rs.StoredEvent]] = {}
        for event in self._deployment.storage.get_events_for_run(self.id):
            if event.event_type == kind:
                found.setdefault(event.asset_key or "", []).append(event)
        return found

    def errors(self) -> dict[str, str]:
        """The last error of each asset that has had one."""
        return {name: dict(events[-1].metadata).get("error", "") for name, events in self.events("StepFailure").items()}

    def pods(self, output: str | None = None) -> list[str]:
        """The step pods that have not been deleted, oldest first: all, or those for one output."""
        pods = self._cluster.api("GET", f"{PODS}?labelSelector=rivers.io/run-id={self.id}")["items"]
        pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
        return [pod["metadata"]["name"] for pod in pods if not output or output in pod["spec"]["containers"][0]["args"]]

    def log(self, pod: str) -> str:
        """What the pod has printed so far."""
        file = self._cluster.kubelet.log(pod)
        return file.read_text(errors="replace") if file.exists() else ""

    def kill(self, pod: str) -> None:
        """End the pod with no warning, as when its node is lost."""
        until(lambda: self._cluster.kubelet.has_started(pod))
        self._cluster.kubelet.kill(pod)

    def evict(self, pod: str) -> None:
        """Delete the pod, as when its node is drained. It gets SIGTERM, and is killed after 30 s."""
        self._cluster.api("DELETE", f"{PODS}/{pod}")

    def cancel(self) -> None:
        """Cancel the run, and delete its steps' pods."""
        self._deployment.storage.request_cancellation(self.id)
        jobs = f"/apis/batch/v1/namespaces/default/jobs?labelSelector=rivers.io/run-id={self.id}"
        self._cluster.api("DELETE", f"{jobs}&propagationPolicy=Background")


def _listed(env: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in env.items()]
