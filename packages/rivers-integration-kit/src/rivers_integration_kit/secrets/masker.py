"""One masker for logs, errors and metadata."""

import base64
import logging
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ahocorasick_rs import AhoCorasick

from rivers_integration_kit.errors import ToolError
from rivers_integration_kit.secrets.secret_encodings import URL_PASSWORD, encodings_of
from rivers_integration_kit.secrets.settings import secrets_in

MASK = "***"
COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

_LONGEST_WORD_ONLY = 3
_BASIC_AUTH = re.compile(r"Basic ((?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{3}=|[A-Za-z0-9+/]{2}==)?)(?![A-Za-z0-9+/])")
_GO_MISFORMAT = re.compile(r"%!.?\(")


class Masker(logging.Filter):
    """Hides the secrets that it was given, in every spelling. It is also a logging filter.

    Parse a tool's output before you mask it: a secret such as `1` or `orders` would change what the tool said.
    """

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        super().__init__()
        self._secrets: set[str] = set()
        self._encodings: set[str] = set()
        self._words: set[str] = set()
        self._matcher: AhoCorasick | None = None
        self._changing = threading.Lock()
        self.add(*secrets)

    def __repr__(self) -> str:
        return f"Masker({len(self._secrets)} secrets)"

    def add(self, *secrets: str) -> None:
        with self._changing:
            for secret in set(secrets) - self._secrets:
                self._secrets.add(secret)
                self._encodings |= encodings_of(secret)
                self._matcher = None

    def add_word(self, value: str) -> None:
        """Hide a value that may well be no secret, such as `prod`. As typed, it is masked only as a whole word."""
        with self._changing:
            forms = encodings_of(value)
            self._words |= forms & {value, value.strip()}
            self._encodings |= forms - self._words
            self._matcher = None

    def add_from(self, value: object) -> None:
        """Add the secrets that `secrets_in` finds."""
        self.add(*secrets_in(value))

    def mask(self, text: str, *, words: bool = True) -> str:
        """The text without its secrets and colour codes. For a column's name, `words=False` spares `add_word`'s."""
        if "\x1b" in text:
            text = COLOUR_CODE.sub("", text)
        spans = sorted(self._spans(text, words))
        if not spans:
            return text
        pieces, done = [], -1
        for start, end in spans:
            if start > done:
                pieces += [text[max(done, 0) : start], MASK]
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def mask_all(self, value: Any) -> Any:
        """A copy of nested lists and dicts, with every string masked."""
        if isinstance(value, str):
            return self.mask(value)
        if isinstance(value, Mapping):
            return {self.mask_all(key): self.mask_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask_all(item) for item in value]
        return value

    def trim(self, text: str) -> str:
        """Shorten a text that was cut off, so that it does not end in a part of a secret."""
        with self._changing:
            end = max(0, len(text) - max(map(len, self._encodings | self._words), default=0))
        for start, stop in sorted(self._spans(text), reverse=True):
            if start < end < stop:
                end = start
        return text[:end]

    def scrub(self, error: BaseException) -> BaseException:
        """Mask an exception, its notes and its causes.

        Returns:
            The same exception, or a `ToolError` in its place when it builds its message from more than its `args`.
        """
        return self._scrub(error, {})

    def filter(self, record: logging.LogRecord) -> bool:
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # logging never raises over a wrong format string
            message = f"{record.msg} {record.args}"
        record.msg, record.args = self.mask(message), None
        if record.exc_info and record.exc_info[1]:
            error = self.scrub(record.exc_info[1])
            record.exc_info = (type(error), error, error.__traceback__)
        return True

    def _scrub(self, error: BaseException, seen: dict[int, BaseException]) -> BaseException:
        if id(error) in seen:
            return seen[id(error)]
        clean = error
        if self._shows_secret(error):
            error.args = tuple(self.mask_all(error.args))
        if self._shows_secret(error) or (isinstance(error, BaseExceptionGroup) and self._replaces_member(error, seen)):
            members = [str(self._scrub(member, seen)) for member in getattr(error, "exceptions", ())]
            clean = ToolError(self.mask("\n".join([f"{type(error).__name__}: {error}", *members])))
            clean.__traceback__ = error.__traceback__
        seen[id(error)] = clean
        if hasattr(error, "__notes__"):
            clean.__notes__ = self.mask_all(error.__notes__)
        suppressed = error.__suppress_context__
        clean.__cause__ = None if error.__cause__ is None else self._scrub(error.__cause__, seen)
        clean.__context__ = None if error.__context__ is None else self._scrub(error.__context__, seen)
        clean.__suppress_context__ = suppressed
        return clean

    def _shows_secret(self, error: BaseException) -> bool:
        return any(self.mask(text) != text for text in (str(error), repr(error)))

    def _replaces_member(self, group: BaseExceptionGroup[BaseException], seen: dict[int, BaseException]) -> bool:
        seen[id(group)] = group
        return [self._scrub(member, seen) for member in group.exceptions] != list(group.exceptions)

    def _spans(self, text: str, words: bool = True) -> Iterator[tuple[int, int]]:
        if "://" in text and "@" in text:
            yield from (match.span(1) for match in URL_PASSWORD.finditer(text))
        if not (self._encodings or self._words):
            return
        # The matcher takes no lone surrogates. Replacing them keeps every position.
        searched = text if text.isascii() else text.encode(errors="replace").decode()
        for _, start, end in (self._matcher or self._build()).find_matches_as_indexes(searched, overlapping=True):
            neighbours = text[start - 1 : start] + text[end : end + 1]
            if (found := text[start:end]) in self._words and found not in self._encodings:
                if words and not re.search(r"\w", neighbours):
                    yield start, end
            elif end - start > _LONGEST_WORD_ONLY or not any(map(str.isalnum, neighbours)):
                yield start, end
        if "Basic " in text and "uthorization" in text:
            yield from (match.span(1) for match in _BASIC_AUTH.finditer(text) if b":" in base64.b64decode(match[1]))
        if "%!" in text:
            # Go took an encoded URL for a format string, and may have put its own arguments inside the password.
            yield from (word.span() for word in re.finditer(r"\S+", text) if _GO_MISFORMAT.search(word[0]))

    def _build(self) -> AhoCorasick:
        with self._changing:
            forms = [text.encode(errors="replace").decode() for text in self._encodings | self._words]
            matcher = self._matcher = AhoCorasick(forms)
        return matcher
