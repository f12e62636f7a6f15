"""Runs a command in namespaces of its own, where the `cluster` fixture can start. It needs Linux and root.

    python -m rivers_integration_kit.testing.isolated pytest -m cluster

The command sees no network but its own loopback, and has a /tmp of its own. Nothing in there outlives it.
"""

import os
import shutil
import subprocess
import sys

from rivers_integration_kit.testing.cluster import ISOLATED, PROGRAMS
from rivers_integration_kit.testing.namespaces import in_namespaces

# The shell stays, as the process that reaps orphans.
_INSIDE = 'ip link set lo up; "$@"; exit'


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
    env = {name: value for name, value in env.items() if name != "TMPDIR"} | {ISOLATED: "1"}
    isolated = in_namespaces("--net", _INSIDE, command, env, kept_as="rw")
    return subprocess.call(["setpriv", "--pdeathsig=KILL", *isolated], env=env)  # so that they end if we are killed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
