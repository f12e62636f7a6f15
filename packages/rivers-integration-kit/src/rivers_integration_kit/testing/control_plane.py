"""Kubernetes' own API server, etcd and Job controller, and rivers' storage server."""

import contextlib
import functools
import json
import secrets
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rivers_integration_kit.testing.kubelet import Api
from rivers_integration_kit.testing.runs import wait_until
from rivers_integration_kit.testing.servers import free_port, running

RIVERS_OBJECTS = "/apis/rivers.io/v1alpha1/namespaces/default"

# rivers' wheel holds the SurrealDB server that `rivers dev` uses.
_STORAGE = """
import pathlib, signal, rivers
host = rivers._core.DevHost("storage")
rivers.Storage.connect(host.endpoint)
pathlib.Path("starting").write_text(host.endpoint)
pathlib.Path("starting").rename("endpoint")
signal.pause()
"""


@contextlib.contextmanager
def storage_server(folder: Path) -> Iterator[str]:
    """Gives the endpoint."""
    with _serving(folder, sys.executable, "-c", _STORAGE):
        wait_until((folder / "endpoint").exists, 120)
        yield (folder / "endpoint").read_text()


@contextlib.contextmanager
def control_plane(folder: Path) -> Iterator[Api]:
    """Leaves `kubeconfig` and the servers' logs in the folder."""
    port, etcd = free_port(), f"http://127.0.0.1:{free_port()}"
    api = Api(f"https://127.0.0.1:{port}", secrets.token_hex())
    _write_credentials(folder, api)
    with (
        _serving(
            folder,
            "etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        ),
        _serving(
            folder,
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.1.0.0/24",
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--disable-admission-plugins=ServiceAccount",
        ),
    ):
        wait_until(functools.partial(_answers, api, "/api/v1/namespaces/default"), 180)
        for kind in ("CodeLocation", "Run"):
            _define(api, kind)
        controllers = ["--controllers=job,garbagecollector", "--leader-elect=false", "--secure-port=0"]
        with _serving(folder, "kube-controller-manager", "--kubeconfig=kubeconfig", *controllers):
            yield api


@contextlib.contextmanager
def _serving(folder: Path, program: str, *arguments: str) -> Iterator[None]:
    with (
        (folder / f"{Path(program).name}.log").open("wb") as log,
        running([program, *arguments], cwd=folder, stdout=log, stderr=log),
    ):
        yield


def _write_credentials(folder: Path, api: Api) -> None:
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key"], cwd=folder, check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{api.token},tester,1,system:masters\n")
    config = {
        "clusters": [{"name": "test", "cluster": {"server": api.url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": api.token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))


def _define(api: Api, kind: str) -> None:
    """One of rivers' kinds of object, with any fields."""
    plural, anything = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": anything}}
    spec = {"group": "rivers.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    definition = {"metadata": {"name": f"{plural}.rivers.io"}, "spec": {**spec, "versions": [version]}}
    api("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    wait_until(functools.partial(_answers, api, f"{RIVERS_OBJECTS}/{plural}"))


def _answers(api: Api, path: str) -> bool:
    try:
        return bool(api("GET", path))
    except OSError:
        return False
