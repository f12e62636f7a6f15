"""The definitions that `test_kit_cluster.py` deploys. The tool is psql, and a test holds it up with a table `holds`."""

import os
import signal
import sys
import time

import rivers as rs

import rivers_integration_kit as kit

TWICE = rs.RetryPolicy(max_retries=2)
HOLD = "DO $$ BEGIN WHILE EXISTS (SELECT FROM holds WHERE name = '{0}') LOOP PERFORM pg_sleep(0.1); END LOOP; END $$"


def psql(*statements):
    commands = [word for statement in statements for word in ("-c", statement)]
    tool = kit.Process(["psql", "-Xq", "-vON_ERROR_STOP=1", "-d", os.environ["WAREHOUSE"], *commands])
    list(tool)
    return None if tool.returncode == 0 else tool.tail()


def load(context):
    """An output appends three rows, unless its name has a word that says otherwise."""
    with kit.Ledger(context, context.output_selection, title="The load failed") as ledger:
        ledger.repeatable(name for name in ledger.pending if "replacing" in name)
        for name in sorted(ledger.pending):
            table = name.partition("_by_")[0]
            with kit.locked(tables=[table] if "shared" in name else [], log=context.log):
                error = psql(
                    f"INSERT INTO starts VALUES ('{name}')",
                    HOLD.format(name),
                    f"SELECT 1 / {int('broken' not in name)}",
                    f"SELECT 1 / (count(*) - {int('flaky' in name)}) FROM starts WHERE name = '{name}'",
                    f"INSERT INTO rows SELECT '{name}' FROM generate_series(1, 3)",
                )
            if error:
                ledger.failed(name, error, changed=False)
            elif "spoiling" in name and psql(f"SELECT 1 / (count(*) - 2) FROM starts WHERE name = '{name}'"):
                ledger.failed(name, "its second load is half written", bad_data=True)
            else:
                yield ledger.written(name, {"note": rs.MetadataValue.md("*three*")}, rows_written=3)


async def async_load(context):
    async for result in kit.Iteration(load(context)):
        yield result


def step(*names, after=None, body=load, metadata=None, **options):
    deps = [rs.AssetDef.dep(after)] if after else []
    outputs = [rs.AssetDef(name, deps=deps, metadata=metadata) for name in names]
    return kit.multi_asset(body, outputs, name=f"{names[0]}_step", **options)


IN_RUN_POD = {"rivers/executor": "parallel"}


def look_around(context):
    unwritable = [folder for folder in (".", "/var/tmp", "/tmp", os.environ["HOME"]) if not os.access(folder, os.W_OK)]
    yield rs.Materialization(output_name="surroundings", metadata={"seen": f"{os.getpid()} {os.getuid()} {unwritable}"})


def miss_sigterm():
    """A first process ignores that signal until it has a handler, and the kit sets one with its first step."""
    signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    print("still loading", flush=True)
    while signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        time.sleep(0.1)
    print("missed SIGTERM", flush=True)


if "m_slow_to_load" in sys.argv:
    miss_sigterm()

steps = [
    step("surroundings", body=look_around),
    step("a1", "a2_broken"),
    step("a_reader", after="a1"),
    step("b1", "b2", gate="never"),
    step("b_reader", after="b2"),
    step("c1_broken", "c2", retry=TWICE),
    step("d1", "d2", "d3_flaky"),
    step("e1_broken", "e2"),
    step("f_cancelled"),
    step("f_cancelled_async", body=async_load),
    step("g1", "g2", "g3_replacing", retry=TWICE),
    step("h1", "h2", retry=TWICE),
    step("i_shared_replacing", retry=TWICE, body=async_load),
    step("j_shared_by_one"),
    step("j_shared_by_two"),
    step("j_neighbour"),
    step("l_spoiling"),
    step("l_spoiling_here", metadata=IN_RUN_POD),
    step("l_reader", after="l_spoiling_here"),
    step("m_slow_to_load"),
    step("k_appending", metadata=IN_RUN_POD),  # these two go to worker processes
    step("k_shared_replacing", metadata=IN_RUN_POD),
    step("k_replacing", body=async_load, metadata=IN_RUN_POD),
]
policy = rs.RetryPolicy(max_retries=1) if os.environ.get("DEFAULT_RETRY") else None
repo = rs.CodeRepository(steps, default_executor=rs.Executor.kubernetes(), default_retry_policy=policy)
