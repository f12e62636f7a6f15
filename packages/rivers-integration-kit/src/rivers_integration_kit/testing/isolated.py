"""Runs a command in namespaces of its own, where the `cluster` fixture can start. It needs Linux and root.

    python -m rivers_integration_kit.testing.isolated pytest -m cluster

The command sees no network but its own loopback, and every process and mount in there ends with it.
"""

import os
import shutil
import subprocess
import sys
import tempfile

from rivers_integration_kit.testing.cluster import ISOLATED, PROGRAMS

# The shell stays, as the process that reaps orphans.
_INSIDE = 'ip link set lo up && "$@"; exit'


def main(command: list[str]) -> int:
    if not command:
        sys.exit(__doc__)
    if sys.platform != "linux" or os.geteuid() != 0:
        sys.exit("The test cluster needs Linux and root.")
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"], "/usr/sbin"])
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=env["PATH"])]:
        sys.exit(
            f"Not on the PATH: {', '.join(missing)}. The test cluster needs conda-forge's kubernetes-server and etcd, "
            "and Debian's iproute2, openssl and util-linux."
        )
    namespaces = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with tempfile.TemporaryDirectory(prefix="cluster-") as folder:
        env |= {ISOLATED: "1", "TMPDIR": folder}
        # setpriv ends the namespaces even if this process is killed.
        return subprocess.call(
            ["setpriv", "--pdeathsig=KILL", *namespaces, "sh", "-c", _INSIDE, "sh", *command], env=env
        )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
