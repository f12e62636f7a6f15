"""Sling does not hang when a busy machine pulls the lines of DuckDB's answer apart."""

import subprocess
import sys

from sling_site import replication, rows_written

from rivers_sling.compat.duckdb_relay import END, START
from rivers_sling.run import binaries

# Without the relay, Sling hangs on this within a few statements.
HALTING = """#!{python}
import subprocess, sys, time
for line in subprocess.Popen([{duckdb!r}, *sys.argv[1:]], stdout=subprocess.PIPE).stdout:
    sys.stdout.buffer.write(line)
    sys.stdout.flush()
    if line.startswith(b"___end"):
        time.sleep(0.015)
"""


def test_a_pause_between_duckdbs_end_markers_hangs_no_load(site, monkeypatch):
    program = site.folder / "halting duckdb"
    program.write_text(HALTING.format(python=sys.executable, duckdb=binaries.duckdb_cli()))
    program.chmod(0o700)
    monkeypatch.setenv("DUCKDB_PATH", str(program))
    outcome = site.run(replication("main.books main.loans", "DUCK"), resource=site.resource(idle_timeout=90))
    assert rows_written(outcome) == {"main.books": 3, "main.loans": 2}
    assert site.in_duck("select count(*) from raw.books") == [(3,)]


def statement(query):
    start, end = START.decode(), END.decode()
    return f"select '{start}' as marker;\n{query};\nselect '{end}' AS {end};\n".encode()


def test_each_statement_ends_with_one_marker_or_one_error_and_its_rows_are_untouched(tmp_path):
    rows = "select n, repeat('é', n % 70) || chr(13) as text from range(30000) numbers(n)"
    direct = subprocess.run([binaries.duckdb_cli(), "-csv"], input=f"{rows};".encode(), capture_output=True, check=True)
    command, pipes = [binaries.relayed(binaries.duckdb_cli(), tmp_path), "-csv"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipes, stdout=pipes, stderr=subprocess.STDOUT) as relay:

        def answer(query, last):
            relay.stdin.write(statement(query))
            relay.stdin.flush()
            lines = [relay.stdout.readline()]
            while lines[-1] and last not in lines[-1]:
                lines.append(relay.stdout.readline())
            assert [line.strip() for line in lines[:2]] == [b"marker", START]
            return lines[2:]

        assert b"".join(answer(rows, END)[:-1]) == direct.stdout
        # The second swallows the statement that prints the marker.
        for wrong in ("select * from nowhere", "select 1 -- and"):
            (error,) = answer(wrong, b"Error")
            assert b"LINE" in error
        assert [line.strip() for line in answer("select 7 as n", END)] == [b"n", b"7", END]
        assert END not in relay.communicate()[0]


def test_an_error_at_the_start_comes_with_duckdbs_exit_code(tmp_path):
    command = [binaries.relayed(binaries.duckdb_cli(), tmp_path), tmp_path / "absent" / "a.duckdb"]
    ended = subprocess.run(command, input=statement("select 1"), capture_output=True, check=False)
    assert (ended.returncode, b"No such file or directory" in ended.stderr) == (1, True)
