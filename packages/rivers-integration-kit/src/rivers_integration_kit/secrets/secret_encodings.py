"""The ways in which tools print a secret."""

import base64
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus, unquote

# After a port and then a JSON field or a JDBC property, an `@` belongs to no login.
URL_PASSWORD = re.compile(r"""://[^\s/:@]*:(?!\d+(?:["'],|;\w+=))([^\s/]+)@""")

# A password that holds a bare `/` or `?` is not a valid URL, but people write it, and tools quote it in their errors.
_TYPED_URL_PASSWORD = re.compile(r"://[^\s/:@]*:(.+)@")
_NAMED_SECRET = re.compile(r"(?i)(?:password|pwd|secret|token|api_?key|access_?key|sig)=('[^']*'|[^\s&;]+)")
_GO_VERB = re.compile(r"%[-+# 0-9.]*(.|$)")
_SHORTEST_BASE64 = 6


def inner_secrets(text: str) -> list[str]:
    """The password in a URL, and what follows a name such as `password=`."""
    found = _TYPED_URL_PASSWORD.findall(text) + [value.strip("'") for value in _NAMED_SECRET.findall(text)]
    return list(filter(None, found))


def encodings_of(secret: str) -> set[str]:
    """Every form of a secret to look for, including the password inside it when it is a URL."""
    wholes = {secret, secret.strip(), *inner_secrets(secret)}
    found = {form for whole in wholes for text in {whole, unquote(whole)} for form in _encodings(text)}
    # Output is masked line by line, so each line of a key counts. A line such as `}` gives nothing away.
    lines = [line.strip() for line in secret.splitlines()]
    found.update([line for line in lines if re.search(r"\w", line)] or lines)
    return {form for form in found if form.strip()}


def _encodings(text: str) -> Iterator[str]:
    raw = text.encode(errors="replace")
    yield from (raw.decode(), text.replace("'", "''"), repr(text)[1:-1])

    # What Python, Go and JavaScript each leave unescaped.
    for encoded in (quote_plus(raw), *(quote(raw, safe) for safe in ("", "/", "$&+,;=", "!*'()"))):
        yield encoded
        yield re.sub(r"%[0-9A-F]{2}", lambda escape: escape[0].lower(), encoded)
        if "%" in encoded:
            yield _GO_VERB.sub(lambda verb: verb[1] if verb[1] in "%" else f"%!{verb[1]}(MISSING)", encoded)

    for escaped in (json.dumps(text)[1:-1], json.dumps(raw.decode(), ensure_ascii=False)[1:-1]):
        yield from (escaped, json.dumps(escaped)[1:-1], escaped.replace("/", "\\/"))
        yield re.sub(r"[<>&]", lambda char: f"\\u{ord(char[0]):04x}", escaped)

    # Inside `user:password` a secret starts at any of three offsets. The characters at its edges mix with neighbours.
    yield base64.b64encode(raw).decode() if len(raw) > 3 else ""
    for offset, skipped in enumerate((0, 2, 3)):
        core = base64.b64encode(bytes(offset) + raw).decode()[skipped : (offset + len(raw)) * 4 // 3]
        if len(core) >= _SHORTEST_BASE64:
            yield core
