import os
import subprocess
import sys

import pytest

import rivers_integration_kit as kit
from rivers_integration_kit.testing import wait_until

FORKS = """
import os, sys, rivers_integration_kit as kit
folder = kit.process_dir()
if not os.fork():
    sys.exit()
os.wait()
print(folder, folder.is_dir(), flush=True)
"""


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "new" / "mark"
    with kit.replacing(path) as draft:
        draft.write_text("first")
        assert not path.exists()
    with pytest.raises(ZeroDivisionError), kit.replacing(path) as draft:
        draft.write_text("second")
        raise ZeroDivisionError
    assert [file.read_text() for file in path.parent.iterdir()] == ["first"]


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_the_folder_of_a_process_outlasts_its_forks_and_ends_with_it(ending):
    folder, was_there = subprocess.run([sys.executable, "-c", FORKS + ending], capture_output=True).stdout.split()
    assert was_there == b"True"
    wait_until(lambda: not os.path.exists(folder))
