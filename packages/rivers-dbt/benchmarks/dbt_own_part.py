"""Prints the CPU time that rivers-dbt itself takes to define and to follow a whole build: neither dbt's nor rivers'."""

import sys
import time

import rivers as rs
from rivers.testing import memory_storage

from rivers_dbt import DbtProject, DbtResource

spent = -time.thread_time()
project = DbtProject(sys.argv[1])


@project.assets()
def models(context, dbt: DbtResource):
    global spent
    spent -= time.thread_time()
    for result in dbt.cli(["build"], context):
        spent += time.thread_time()
        yield result
        spent -= time.thread_time()
    spent += time.thread_time()


spent += time.thread_time()
repo = rs.CodeRepository(assets=[models], resources={"dbt": DbtResource(project)})
repo.resolve(memory_storage())
assert repo.materialize().success
print("\nspent", spent)
