import asyncio
import contextlib
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import psutil
import pytest

import rivers_integration_kit as kit
from rivers_integration_kit.testing import still_running, wait_until


@contextlib.contextmanager
def holder(program, argument):
    """Another process that runs `program`, and keeps what it took until it is killed."""
    command = [sys.executable, "-c", f"import sys\n{program}\nprint(flush=True); input()", argument]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


def take(**targets):
    with kit.locked(**targets):
        return True


@pytest.fixture
def table(tmp_path):
    return f"{tmp_path}/raw.trips"


def test_a_waiting_step_says_why_and_goes_on_when_the_holder_is_killed(table, caplog):
    caplog.set_level("INFO")
    program = "import rivers_integration_kit as kit; lock = kit.locked(tables=[sys.argv[1]]); lock.__enter__()"
    with ThreadPoolExecutor() as pool, holder(program, table.upper()) as process:
        waiting = pool.submit(take, tables=[f"{table}_other", table])
        wait_until(lambda: f"Waiting for {table}:" in caplog.text)
        assert take(tables=[f"{table}_other"]), "a waiting step holds nothing"
        assert not waiting.done()
        process.kill()
        assert waiting.result(30)


def test_threads_take_turns_whatever_the_order_of_their_tables(table):
    inside = threading.Semaphore()

    def write(order):
        with kit.locked(tables=[f"{table}{number}" for number in order]):
            alone = inside.acquire(blocking=False)
            kit.sleep(0.02)
            inside.release()
            return alone

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(write, ["12", "21"] * 3))


def test_one_step_can_hold_more_tables_than_it_may_open_files(table):
    assert take(tables=[f"{table}{number}" for number in range(3000)])


def test_a_thread_that_would_wait_for_itself_is_told(table):
    with kit.locked(tables=[table]), pytest.raises(kit.ToolError, match="already holds"):
        take(tables=[table])


def test_a_cancelled_task_stops_waiting(table):
    def wait():
        yield take(tables=[table])

    async def main():
        async with asyncio.timeout(0.2):
            async for _ in kit.Iteration(wait()):
                pass

    with kit.locked(tables=[table]), pytest.raises(TimeoutError):
        asyncio.run(main())


def test_the_wait_covers_a_program_that_has_the_duckdb_file_open(tmp_path, caplog):
    caplog.set_level("INFO")
    file = tmp_path / "w.duckdb"
    with ThreadPoolExecutor() as pool, holder("import duckdb; db = duckdb.connect(sys.argv[1])", file) as process:
        with pytest.raises(kit.ToolTimeout, match="still open"):
            take(duckdb_files=[file], patience=0)
        waiting = pool.submit(take, duckdb_files=[file])
        wait_until(lambda: "a connection has it open" in caplog.text)
        process.kill()
        assert waiting.result(30)


def test_asking_about_a_file_leaves_this_processs_own_connection_its_lock(tmp_path):
    file = tmp_path / "w.duckdb"
    with duckdb.connect(file):
        assert take(duckdb_files=[file], in_process=True)
        with pytest.raises(kit.ToolTimeout):
            take(duckdb_files=[file], patience=0)


def test_after_a_kill_the_lock_lasts_until_the_tool_has_ended(table, tmp_path):
    (tmp_path / "tool.py").write_text("""
import pathlib, signal, sys, time
here = pathlib.Path(__file__).parent
signal.signal(signal.SIGINT, lambda *_: (here / "interrupted").touch())
print(flush=True)
while not (here / "may end").exists():
    time.sleep(0.01)
""")
    program = f"""
import rivers_integration_kit as kit
lock = kit.locked(tables=[sys.argv[1]]); lock.__enter__()
lines = iter(kit.Process([sys.executable, {str(tmp_path / "tool.py")!r}], grace=60)); next(lines)
"""
    log, waited = logging.Logger("lock"), []
    log.addFilter(waited.append)
    with ThreadPoolExecutor() as pool, holder(program, table) as process:
        process.kill()
        wait_until((tmp_path / "interrupted").exists)
        waiting = pool.submit(take, tables=[table], log=log)
        wait_until(lambda: waited or waiting.done())
        assert not waiting.done()
        (tmp_path / "may end").touch()
        assert waiting.result(30)


def test_the_guard_stops_a_tool_without_importing_rivers(tmp_path):
    (tmp_path / "rivers.py").write_text("raise SystemExit")
    program = """
import rivers_integration_kit as kit
sys.path.insert(0, sys.argv[1])
lines = iter(kit.Process(["sh", "-c", "echo; exec sleep 120"])); next(lines)
"""
    with holder(program, tmp_path) as process:
        [tool] = [child for child in psutil.Process(process.pid).children() if child.name() in ("sh", "sleep")]
    wait_until(lambda: not still_running([tool]), 20)


def test_a_fork_leaves_its_parents_lock_alone(table):
    program = """
import os, sys, rivers_integration_kit as kit
with kit.locked(tables=[sys.argv[1]]):
    if not os.fork():
        os._exit(0)
    os.wait()
"""
    done = subprocess.run([sys.executable, "-Wignore", "-c", program, table], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_mutex_that_is_not_free_is_not_waited_for_and_stays_its_holders(tmp_path):
    def is_free():
        with kit.mutex_if_free(str(tmp_path)) as is_taken:
            return is_taken

    with holder("import rivers_integration_kit as kit; (held := kit.mutex(sys.argv[1])).__enter__()", tmp_path):
        assert not is_free()
    with kit.mutex(str(tmp_path)):
        assert [is_free(), is_free()] == [False, False]
    assert [is_free(), is_free()] == [True, True]
