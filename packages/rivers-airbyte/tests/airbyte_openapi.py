"""Checks a request and its reply against Airbyte's OpenAPI description."""

import functools
import re
from pathlib import Path


@functools.cache
def description(path):
    import yaml

    found = yaml.load(Path(path).read_text("utf-8"), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    # The description's own slips: it requires these in one spelling, and defines them in another.
    spelling = {"json_schema": "jsonSchema", "grant_type": "grant-type"}
    for schema in found["components"]["schemas"].values():
        if fields := schema.get("properties"):
            schema["required"] = [
                name if name in fields else spelling.get(name, name) for name in schema.get("required", ())
            ]
            # OpenAPI allows unknown fields, which would let a misspelt one pass.
            schema.setdefault("additionalProperties", False)
    return found


def violations(path, exchange):
    from jsonschema import Draft4Validator

    api = description(path)

    def check(what, value, schema):
        errors = Draft4Validator({"allOf": [schema], "components": api["components"]}).iter_errors(value)
        return [f"{exchange.route} {what}: {error.message[:300]}" for error in errors]

    route = exchange.path.removeprefix("/api")
    item = api["paths"].get(route) or next(
        (
            item
            for key, item in api["paths"].items()
            if "{" in key and re.fullmatch(re.sub("{.*?}", "[^/]+", key), route)
        ),
        {},
    )
    if not (operation := item.get(exchange.method.lower())):
        return [f"{exchange.route}: no such operation"]
    found = []
    parameters = {each["name"]: each["schema"] for each in operation.get("parameters", ()) if each["in"] == "query"}
    for name, text in exchange.query.items():
        schema = parameters.get(name, {"not": {}})
        found += check(name, {"integer": int, "array": lambda one: [one]}.get(schema.get("type"), str)(text), schema)
    if "requestBody" in operation:
        found += check("request", exchange.body, operation["requestBody"]["content"]["application/json"]["schema"])
    if exchange.status == 200:
        found += check("reply", exchange.reply, operation["responses"]["200"]["content"]["application/json"]["schema"])
    return found
