"""Cuts a tool's output into lines of bounded length."""

from collections.abc import Iterable, Iterator

from rivers_integration_kit.secrets.masker import COLOUR_CODE, Masker

CUT_MARK = " [the rest of this line was dropped]"


def split_lines(chunks: Iterable[bytes], masker: Masker, max_line: int) -> Iterator[list[str]]:
    """For each chunk, the lines that it completes, without colour codes. A line past `max_line` bytes is cut."""
    pending = bytearray()

    def finish() -> str:
        text = _decode(pending[:max_line])
        return masker.trim(text) + CUT_MARK if len(pending) > max_line else text

    for chunk in chunks:
        head, newline, rest = chunk.partition(b"\n")
        if len(pending) <= max_line:
            pending += head
        if not newline:
            yield []
            continue
        whole, newline, tail = rest.rpartition(b"\n")
        lines = [finish(), *(_decode(whole).split("\n") if newline else ())]
        pending[:] = tail
        yield lines
    if pending:
        yield [finish()]


def _decode(data: bytes | bytearray) -> str:
    return COLOUR_CODE.sub("", data.decode(errors="replace")).replace("\r\n", "\n").removesuffix("\r")
