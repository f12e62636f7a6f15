"""A source connector that does what its config says, for cases that the real ones cannot be made to show.

`streams` is its catalog. For `read`, it prints the `lines` of the JSON file `script`, where a number is an exit code
and "hang" hangs, and adds what it was given to the file `calls`. With `count`, it sends that many records instead.
"""

import json
import os
import sys
import time
from pathlib import Path

verb, options = sys.argv[1], dict(zip(sys.argv[2::2], sys.argv[3::2], strict=True))
given = {option[2:]: json.loads(Path(path).read_text()) for option, path in options.items()}


def send(kind, content):
    print(json.dumps({"type": kind.upper(), kind: content}))


if verb == "spec":
    login = {"oneOf": [{"properties": {"api_key": {"type": "string", "airbyte_secret": True}}}]}
    send("spec", {"connectionSpecification": {"properties": {"login": login}}})
elif verb == "discover":
    send("catalog", {"streams": given["config"]["streams"]})
elif count := given["config"].get("count"):
    row = '{"id":%d,"port":"Quay %d","tons":%d.5,"seen":"2026-03-01T08:00:00+00:00"}'
    for number in range(count):
        sys.stdout.write(f'{{"type":"RECORD","record":{{"stream":"boats","data":{row % ((number,) * 3)}}}}}\n')
else:
    path = Path(options["--config"])
    facts = {"pid": os.getpid(), "path": str(path), "modes": [path.stat().st_mode, path.parent.stat().st_mode]}
    with open(given["config"]["calls"], "a") as calls:
        print(json.dumps(given | facts), file=calls)
    for line in json.loads(Path(given["config"]["script"]).read_text()):
        if isinstance(line, int):
            sys.exit(line)
        if line == "hang":
            time.sleep(30)
        print(line if isinstance(line, str) else json.dumps(line), flush=True)
