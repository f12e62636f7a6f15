"""Reads and writes YAML the way Sling does.

Sling's parser and PyYAML disagree about plain values: to Sling `09:15:00` and `2024-01-02` are text, `n` is false and
`1e3` is a number. So PyYAML only splits the file into events, and the values are typed here.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 20_000_000, 50, 2_000_000

_WORDS = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "~ null"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*|0x[0-9a-f]+|0o[0-7]+|0b[01]+)", re.IGNORECASE)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_STRAY_SPACE = re.compile(r"^\S*:\xa0|^\xa0|\xa0$")
_ACCIDENTS = {
    re.compile(r"^\s*(```|~~~)"): "a Markdown fence was pasted with the text. Remove it",
    re.compile(r"^ *\t[ \t]*[^\s#]"): "a tab is used as indentation. Use spaces",
    re.compile(r"^ *\xa0|:\xa0"): "a no-break space (U+00A0) stands for a space. Type it again",
}


class BareKey(str):
    """An unquoted key such as `on` or `010`, which Sling reads as something else than text."""

    __slots__ = ()


def read(path: Path) -> Any:
    """The values in a YAML or JSON file, with anchors and merge keys applied."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES:,} bytes")
    data = path.read_bytes()
    if path.suffix.lower() != ".json":  # YAML refuses the pairs of escapes in which JSON writes an emoji
        return parse(data)
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError):
        return parse(data)  # to Sling it is YAML, which allows more and explains its faults


def parse(data: bytes) -> Any:
    events = yaml.parse(data, yaml.CSafeLoader)
    try:
        builder = _Builder(events)
        documents = [builder.value(next(events), 0) for event in events if isinstance(event, yaml.DocumentStartEvent)]
    except yaml.MarkedYAMLError as error:
        raise ValueError(_explain(error, data)) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ValueError(f"line {line}: {error.reason}. Save the file as UTF-8 text") from None
    first, *others = [document for document in documents if document is not None] or [None]
    if others:
        raise ValueError("it holds several YAML documents, and Sling would read only the first")
    return first


def dump(value: Any) -> bytes:
    text: str = yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=-1)
    return text.encode()


def typed(text: str) -> Any:
    """What Sling makes of an unquoted value."""
    if text in _WORDS:
        return _WORDS[text]
    digits = text if text[0] == "_" else text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    return float(digits) if _FLOAT.fullmatch(digits) else text


def as_text(value: Any) -> str:
    """A value as Sling spells it inside other text."""
    if isinstance(value, BareKey):
        value = typed(str(value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        self.count = self.characters = 0

    def value(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _fault(event, f"it is nested more than {MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise _fault(event, f"the alias *{event.anchor} comes before the end of its anchor, or has none")
            value, count, characters = self.anchors[event.anchor]
            self.grow(event, count, characters)
            return value
        count, characters = self.count, self.characters
        self.grow(event, 1, len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self.until(yaml.SequenceEndEvent)]
        else:
            value = self.mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.count - count, self.characters - characters)
        return value

    def grow(self, event: Any, count: int, characters: int) -> None:
        self.count, self.characters = self.count + count, self.characters + characters
        if self.count > MAX_VALUES or self.characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values" if self.count > MAX_VALUES else f"{MAX_BYTES:,} characters"
            raise _fault(event, f"it holds more than {limit}, counting those behind aliases")

    def mapping(self, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: set[str] = set()
        for event in self.until(yaml.MappingEndEvent):
            key = self.value(event, depth)
            if isinstance(key, dict | list):
                raise _fault(event, "a key that starts with { or [ needs quotes")
            if not isinstance(key, str):
                key = BareKey(getattr(event, "value", as_text(key)))
            value = self.value(next(self.events), depth)
            if key == "<<":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise _fault(event, "`<<` merges mappings only")
                    merged |= {name: item for name, item in source.items() if name not in merged}
            elif key in own:
                raise _fault(event, f"`{key}` is given twice")
            else:
                own.add(key)
                merged[key] = value
        return merged

    def until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self.events), end):
            yield event


def _scalar(event: Any) -> Any:
    if event.style or event.tag in ("!", "tag:yaml.org,2002:str"):
        return event.value
    if _STRAY_SPACE.search(event.value):
        raise _fault(event, "a no-break space (U+00A0) stands for a space. Type it again")
    return typed(event.value)


def _fault(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _explain(error: yaml.MarkedYAMLError, data: bytes) -> str:
    """The parser often stumbles a line after the cause, and names none that people know."""
    lines = data.decode("utf-8-sig", errors="replace").splitlines()
    at = error.problem_mark.line if error.problem_mark else 0
    for number in range(max(at - 1, 0), min(at + 1, len(lines))):
        for pattern, cause in _ACCIDENTS.items():
            if pattern.search(lines[number]):
                return f"line {number + 1}: {cause}"
    began = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"line {at + 1}: {error.problem}{began}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"`{key}` is given twice")
        found[key] = value
    return found


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def quoted(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style='"')

    def bare(self, key: BareKey) -> yaml.Node:
        tag = self.resolve(yaml.ScalarNode, key, (True, False))
        return self.represent_scalar(tag, str(key))


_Dumper.add_representer(str, _Dumper.quoted)
_Dumper.add_representer(BareKey, _Dumper.bare)
