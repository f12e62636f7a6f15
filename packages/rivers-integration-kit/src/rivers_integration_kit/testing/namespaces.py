"""Linux namespaces, for the cluster and for each of its pods."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

_EMPTY_TMP = """
set -e
mount -t tmpfs none /dev/shm
mkdir -m 1777 /dev/shm/tmp
for folder in $1; do mkdir "/dev/shm$folder"; mount --bind -o "$2" "$folder" "/dev/shm$folder"; done; shift 2
mount --rbind /dev/shm/tmp /tmp
"""


def in_namespaces(
    kind: str, script: str, arguments: Sequence[str], env: Mapping[str, str], *, kept_as: str
) -> list[str]:
    """The command that runs a shell script as a first process. When it is killed, all that it started is too.

    Args:
        kind: unshare's option for another namespace than those of processes and mounts.
        script: It gets a /tmp in memory, with only those folders of the old one that it or Python may need.
        arguments: The script's.
        env: The script's environment.
        kept_as: `ro` or `rw`, for those folders.
    """
    named = " ".join([*arguments, *env.values(), *sys.path, os.getcwd()])
    kept = " ".join(filter(os.path.isdir, set(re.findall(r"/tmp/[\w.+@-]+", named))))
    unshare = ["unshare", kind, "--pid", "--fork", "--mount-proc", "--kill-child"]
    return [*unshare, "sh", "-c", _EMPTY_TMP + script, "sh", kept, kept_as, *arguments]
