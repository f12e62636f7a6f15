"""Stands between Sling and its DuckDB program, and ends each statement with one line: `duckdb_relay.py PROGRAM ...`.

Sling starts a timer for an error, and one for each line that holds its end marker, which DuckDB prints twice. Each
timer ends the statement that is running when it fires. If a busy machine pulls them apart, the later one ends the next
statement, and Sling waits for ever for the output that it has dropped.

This starts with every DuckDB process, so it imports little, and nothing of ours.
"""

import os
import select
import sys

START, END = b"___start_of_duckdb_result___", b"___end_of_duckdb_result___"
_PATIENCE = 0.5  # seconds that an error waits for the end marker, which a syntax error can swallow
_CHUNK = 1 << 16


class Relay:
    """Passes on what DuckDB writes to the pipes `output` and `errors`."""

    def __init__(self, output: int, errors: int) -> None:
        self._output, self._errors, self._open = output, errors, [output, errors]
        self._error = self._rest = b""
        self._has_ended = False
        # A Sling with other markers must get its errors at once.
        self._patience = 0.0

    def run(self) -> None:
        while self._open:
            ready = select.select(self._open, [], [], self._patience if self._error else None)[0]
            if not ready:
                self._end(b"")
            elif self._errors in ready:
                self._error += self._read(self._errors)
            else:
                self._pass_on(self._read(self._output))
        _write(1, self._rest)
        self._end(b"")

    def _read(self, pipe: int) -> bytes:
        if not (data := os.read(pipe, _CHUNK)):
            self._open.remove(pipe)
        return data

    def _pass_on(self, data: bytes) -> None:
        data, self._rest = self._rest + data, b""
        cut = data.rfind(b"\n") + 1
        if len(data) - cut <= len(START) + 1:  # it may be the first part of a marker's line
            data, self._rest = data[:cut], data[cut:]
        for part in data.splitlines(keepends=True) if START in data or END in data else [data]:
            if part.rstrip() == END:
                self._patience = _PATIENCE
                self._end(b"" if self._has_ended else part)
            else:
                self._has_ended &= part.rstrip() != START
                _write(1, part)

    def _end(self, marker: bytes) -> None:
        """Send the statement's error, or else the marker. DuckDB has written the error before the marker."""
        while self._errors in self._open and select.select([self._errors], [], [], 0)[0]:
            self._error += self._read(self._errors)
        if self._error:
            _write(2, b" ".join(self._error.splitlines()) + b"\n")
        else:
            _write(1, marker)
        self._error, self._has_ended = b"", True


def _write(pipe: int, data: bytes) -> None:
    while data:
        data = data[os.write(pipe, data) :]


def main(command: list[str]) -> int:
    (output, its_output), (errors, its_errors) = os.pipe(), os.pipe()
    pipes = [(os.POSIX_SPAWN_DUP2, its_output, 1), (os.POSIX_SPAWN_DUP2, its_errors, 2)]
    duckdb = os.posix_spawnp(command[0], command, os.environ, file_actions=pipes)
    os.close(its_output)
    os.close(its_errors)
    try:
        Relay(output, errors).run()
    except (KeyboardInterrupt, BrokenPipeError):  # Sling is being stopped, or is gone
        return 1
    code = os.waitstatus_to_exitcode(os.waitpid(duckdb, 0)[1])
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
