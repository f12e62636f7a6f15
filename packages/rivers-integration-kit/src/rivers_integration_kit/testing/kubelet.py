"""A stand-in for the scheduler, the kubelet and the container runtime. It enforces no limit on CPU or memory.

An image is a folder, on top of this machine's programs and this Python environment.
"""

import contextlib
import http.client
import json
import os
import signal
import ssl
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from rivers_integration_kit.testing.namespaces import in_namespaces

PODS = "/api/v1/namespaces/default/pods"

# The command becomes the first process. It has no privileges, an empty /tmp and home, and can write nowhere else.
_CONTAINER = """
hostname "$1"; mount --bind -o "$3" "$2" "$2"; mount -o "remount,bind,$3" "$2"; cd "$2"; shift 3
mount -o remount,bind,ro /
mkdir /dev/shm/home
HOME=/dev/shm/home exec unshare --map-user=nobody --map-group=nogroup "$@"
"""
_INHERITED = ("DBT_SEND_ANONYMOUS_USAGE_STATS", "DO_NOT_TRACK", "RUNTIME__DLTHUB_TELEMETRY", "SLING_DISABLE_TELEMETRY")
_left_to_the_next_round = contextlib.suppress(OSError, http.client.HTTPException)


@dataclass(frozen=True)
class Api:
    """The API server. Its certificate is its own, and nobody else is on this network."""

    url: str
    token: str

    def __call__(self, method: str, path: str, body: object = None) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting)
        )
        with opener.open(urllib.request.Request(self.url + path, data, headers, method=method), timeout=60) as reply:
            return json.load(reply)


class Kubelet:
    """Runs every pod that the API server has.

    Args:
        api: The API server.
        folder: Holds `kubeconfig`, and gets each pod's log.
    """

    def __init__(self, api: Api, folder: Path) -> None:
        self._api, self._folder = api, folder
        self._containers: dict[str, subprocess.Popen[bytes]] = {}
        self._deadlines: dict[str, float] = {}  # of the pods that were deleted
        self._reported: dict[str, str] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.25):
                with _left_to_the_next_round:
                    for pod in self._api("GET", f"{PODS}?fieldSelector=status.phase!=Succeeded")["items"]:
                        with _left_to_the_next_round:
                            self._tend(pod)

        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            for container in self._containers.values():
                container.kill()
                container.wait()

    def log(self, pod: str) -> Path:
        return self._folder / f"{pod}.log"

    def has_started(self, pod: str) -> bool:
        return pod in self._containers

    def has_ended(self, pod: str) -> bool:
        return self.has_started(pod) and self._containers[pod].poll() is not None

    def signal(self, pod: str, number: int) -> None:
        """Send it to the container's first process."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for first in [] if self.has_ended(pod) else psutil.Process(self._containers[pod].pid).children():
                first.send_signal(number)

    def start(
        self, name: str, image: Path, command: Sequence[str], env: Mapping[str, str], log: IO[bytes], access: str = "ro"
    ) -> subprocess.Popen[bytes]:
        """Start a container."""
        env = {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "KUBECONFIG": str(self._folder / "kubeconfig"),
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            **env,
        }
        arguments = [name[:63].rstrip("-"), str(image), access, *command]
        contained = in_namespaces("--uts", _CONTAINER, arguments, env, kept_as="ro")
        return subprocess.Popen(contained, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _tend(self, pod: Any) -> None:
        name, is_deleted = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
        if name not in self._containers:
            if is_deleted:
                self._api("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
                return
            self._admit(name, pod["spec"])
        if (code := self._containers[name].poll()) is None:
            self._report(name, "Running", {"running": {}})
            if is_deleted and name not in self._deadlines:
                self._deadlines[name] = time.monotonic() + pod["spec"]["terminationGracePeriodSeconds"]
                self.signal(name, signal.SIGTERM)
            elif is_deleted and time.monotonic() > self._deadlines[name]:
                self.kill(name)
            return
        ending = {"exitCode": code if code >= 0 else 128 - code, "reason": "Error" if code else "Completed"}
        self._report(name, "Failed" if code else "Succeeded", {"terminated": ending})
        if is_deleted:
            self._api("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")

    def kill(self, pod: str) -> None:
        """End all of its processes at once, as when a node is lost."""
        self._containers[pod].kill()

    def _admit(self, name: str, spec: Any) -> None:
        if "nodeName" not in spec:  # the answer to an earlier request may have been lost
            self._api("POST", f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": {"name": "node"}})
        [container] = spec["containers"]
        env = {variable["name"]: variable.get("value", "") for variable in container["env"]}
        command = [*container["command"], *container["args"]]
        with self.log(name).open("wb") as log:
            self._containers[name] = self.start(name, Path(container["image"]), command, env, log)

    def _report(self, name: str, phase: str, state: object) -> None:
        if self._reported.get(name) != phase:
            status = {"name": "step", "image": "", "imageID": "", "ready": False, "restartCount": 0, "state": state}
            self._api("PATCH", f"{PODS}/{name}/status", {"status": {"phase": phase, "containerStatuses": [status]}})
            self._reported[name] = phase
