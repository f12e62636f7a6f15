import asyncio
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import psutil
import pytest

import rivers_integration_kit as kit
from rivers_integration_kit.testing import still_running, wait_until

# Starts one child in its own group and one outside it, and says goodbye when interrupted.
FAMILY = """
import os, pathlib, subprocess, sys, time
children = [subprocess.Popen(["sleep", "120"], start_new_session=apart) for apart in (False, True)]
try:
    print(os.getpid(), *(child.pid for child in children), flush=True)
    time.sleep(120)
except KeyboardInterrupt:
    print("cleaned up", flush=True)
    pathlib.Path(sys.argv[1]).write_text("interrupted")
"""


def python(program, *arguments, **options):
    return kit.Process([sys.executable, "-S", "-c", program, *arguments], name="the tool", **options)


def family_in(text):
    return [psutil.Process(int(pid)) for pid in text.split()]


def assert_ended_cleanly(family, note):
    wait_until(lambda: not still_running(family), 8)
    assert note.read_text() == "interrupted"


def test_lines_arrive_masked_from_both_pipes_with_the_exit_code():
    program = "import sys; print('\\x1b[31mkey=tok3n\\x1b[0m\\r'); sys.stderr.write('no newline'); sys.exit(3)"
    process = python(program, masker=kit.Masker(["tok3n"]))
    lines = {(line.raw, line.text, line.is_stderr) for line in process}
    assert lines == {("key=tok3n", "key=***", False), ("no newline", "no newline", True)}
    assert process.returncode == 3


def test_async_iteration_gives_every_line_and_leaves_the_loop_free(tmp_path):
    """The tool goes on only when the loop, which waits for its next line, has run a callback."""
    program = "import os, sys\nprint(0, flush=True)\nwhile not os.path.exists(sys.argv[1]): pass\n"

    async def main():
        lines = []
        async for line in python(program + "print(*range(1, 5000), sep='\\n')", tmp_path / "go on", timeout=60):
            if not lines:
                asyncio.get_running_loop().call_soon((tmp_path / "go on").touch)
            lines.append(line.text)
        return lines

    lines = asyncio.run(main())
    assert lines == [str(number) for number in range(5000)]


def test_a_missing_program_is_named():
    with pytest.raises(kit.ToolError, match="Cannot start no-such-tool"):
        list(kit.Process(["no-such-tool"]))


def test_break_interrupts_the_tool_and_does_not_wait_out_the_grace(tmp_path):
    for line in python(FAMILY, tmp_path / "note", grace=3600):
        family = family_in(line.raw)
        break
    assert_ended_cleanly(family, tmp_path / "note")


def test_a_cancelled_task_ends_after_the_tool_has(tmp_path):
    async def main():
        started = asyncio.get_running_loop().create_future()

        async def run():
            async for line in python(FAMILY, tmp_path / "note"):
                started.set_result(family_in(line.raw))

        task = asyncio.create_task(run())
        family = await started
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not still_running(family[:1])
        return family

    assert_ended_cleanly(asyncio.run(main()), tmp_path / "note")


def test_a_tool_that_ignores_the_interrupt_is_killed_after_its_grace():
    process = python(
        "import signal, time; signal.signal(2, signal.SIG_IGN); print(flush=True); time.sleep(120)", grace=0.2
    )
    for _ in process:
        break
    assert process.returncode == -signal.SIGKILL


STEP = """
import asyncio, signal, sys, rivers_integration_kit as kit
signal.signal(signal.SIGINT, signal.SIG_IGN if sys.argv[3] == "deaf" else signal.default_int_handler)
process = kit.Process([sys.executable, "-S", "-c", sys.argv[1], sys.argv[2]])
async def main():
    async for line in process:
        print(line.raw, flush=True)
with kit.private_dir() as folder:
    print(folder, flush=True)
    if sys.argv[3] == "async":
        asyncio.run(main())
    for line in process:
        print(line.raw, flush=True)
"""


@pytest.mark.parametrize(
    ("number", "style"),
    [(signal.SIGINT, "sync"), (signal.SIGINT, "async"), (signal.SIGTERM, "async"), (signal.SIGKILL, "deaf")],
)
def test_nothing_outlives_a_step_that_gets_a_signal(tmp_path, number, style):
    command = [sys.executable, "-c", STEP, FAMILY, tmp_path / "note", style]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as step:
        folder = Path(step.stdout.readline().strip())
        family = family_in(step.stdout.readline())
        guards = [child for child in psutil.Process(step.pid).children() if child not in family]
        assert folder.stat().st_mode & 0o077 == 0
        step.send_signal(number)
    assert_ended_cleanly(family, tmp_path / "note")
    wait_until(lambda: not folder.exists() and not still_running(guards), 8)


@pytest.mark.parametrize("limit", ["timeout", "idle_timeout"])
def test_a_hung_tool_is_ended_with_its_last_lines_in_the_error(tmp_path, limit):
    seen = []
    with pytest.raises(kit.ToolTimeout, match=rf"(?s)the tool was stopped.* {limit} of 2 s.*cleaned up"):
        seen.extend(line.raw for line in python(FAMILY, tmp_path / "note", **{limit: 2}))
    assert seen[-1] == "cleaned up"


def test_tools_that_do_not_run_together_time_out_alone(tmp_path):
    silent = python(FAMILY, tmp_path / "note", idle_timeout=2)
    patient = python(
        "import os, sys, time\nwhile not os.path.exists(sys.argv[1]): time.sleep(0.01)", tmp_path / "go on"
    )
    for line in kit.interleave([silent, patient], together=False):
        if line.raw == "cleaned up":
            (tmp_path / "go on").touch()
    assert ("idle_timeout" in str(silent.timed_out), patient.timed_out, patient.returncode) == (True, None, 0)


def test_a_tool_that_waits_for_a_slow_reader_is_not_idle():
    process = python("for _ in range(100): print('x' * 60000)", idle_timeout=1)
    lines = iter(process)
    next(lines)
    limit = kit.TimeLimit(process.idle_timeout * 1.3, "the slow reader")
    wait_until(lambda: not limit.remaining)
    assert process.returncode is None
    assert (len(list(lines)), process.returncode) == (99, 0)


def test_a_child_that_keeps_the_pipes_open_ends_with_the_tool():
    [line] = kit.Process(["sh", "-c", "sleep 120 & echo $!"])
    wait_until(lambda: not psutil.pid_exists(int(line.raw)) or not still_running(family_in(line.raw)), 8)


def test_a_huge_line_and_bytes_that_are_not_utf8_take_little_memory():
    program = "import os\nfor _ in range(100): os.write(1, b'x' * 2**20)\nos.write(1, b'\\ncaf\\xe9\\n')"
    process = python(program)
    tracemalloc.start()
    try:
        huge, last = (line.text for line in process)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10e6
    assert huge.endswith("was dropped]")
    assert last == "caf\ufffd"
    assert len(process.tail()) < 1000


def test_a_million_lines_on_both_pipes_all_arrive():
    process = kit.Process(["sh", "-c", "seq 500000 & seq 500000 >&2; wait"])
    assert sum(int(line.raw) for line in process) == 500_000 * 500_001


def test_interleaved_tools_run_at_once(tmp_path):
    meet = "import os, sys\nopen(sys.argv[1], 'w')\nwhile not os.path.exists(sys.argv[2]): pass\nprint('met')"
    pair = [python(meet, tmp_path / own, tmp_path / other, timeout=30) for own, other in ("ab", "ba")]
    assert {line.process for line in kit.interleave(pair)} == set(pair)


def test_a_daemon_that_keeps_writing_to_the_tools_pipe_does_not_hold_the_step():
    daemon = "import time\nfor _ in range(150): print('tick', flush=True); time.sleep(0.1)\nprint('last')"
    start = f"subprocess.Popen([sys.executable, '-c', {daemon!r}], start_new_session=True)"
    program = f"import subprocess, sys; print({start}.pid)"
    lines = [line.raw for line in kit.Process([sys.executable, "-c", program])]
    assert "last" not in lines
    psutil.Process(int(next(filter(str.isdigit, lines)))).kill()


def test_lines_that_linger_come_whole_and_while_the_tool_runs(tmp_path):
    program = """
import os, sys, time
for number in range(100_000): print(number, flush=True)
while not os.path.exists(sys.argv[1]): time.sleep(0.01)
"""
    seen = []
    for line in python(program, tmp_path / "heard", linger=3600, timeout=60):
        seen.append(int(line.raw))
        if len(seen) == 100_000:
            (tmp_path / "heard").touch()
    assert seen == list(range(100_000))


@pytest.mark.parametrize(("room", "chosen", "is_used"), [(0, "", True), (1 << 60, "", False), (0, "/tmp", False)])
def test_a_folder_is_in_memory_only_with_room_and_no_tmpdir(monkeypatch, tmp_path, room, chosen, is_used):
    monkeypatch.setattr("rivers_integration_kit.process.temporary_files._MEMORY", str(tmp_path))
    monkeypatch.setattr("rivers_integration_kit.process.temporary_files._ROOM", room)
    monkeypatch.setenv("TMPDIR", chosen)
    with kit.private_dir(in_memory=True) as folder, kit.private_dir() as usual:
        assert (folder.parent == tmp_path, usual.parent == tmp_path) == (is_used, False)
        assert folder.stat().st_mode & 0o077 == 0
    assert not folder.exists()
