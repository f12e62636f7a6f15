"""Writes the dbt projects that the benchmark runs."""

import yaml

DUCKDB = {"type": "duckdb", "path": "wh.duckdb"}


def name(number):
    return f"m{number:04}"


def write_project(folder, models, *, layers=5, macros=0, target=DUCKDB, seconds=0):
    """Layers of equal width. Each model joins two of the layer before, has two tests, and sleeps for `seconds`."""
    width = models // layers
    files = {
        "dbt_project.yml": {"name": "bench", "profile": "bench", "models": {"+materialized": "table"}},
        "profiles.yml": {"bench": {"target": "dev", "outputs": {"dev": {"threads": 4, **dict(target)}}}},
    }
    if seconds:
        files["dbt_project.yml"]["models"]["+pre-hook"] = f"select pg_sleep({seconds})"
    for number in range(macros):
        inner = f"{{{{ scale{number - 1}(column) }}}}" if number % 10 else "{{ column }}"
        files[f"macros/scale{number}.sql"] = f"{{% macro scale{number}(column) %}}({inner} + 1){{% endmacro %}}"
    for layer in range(layers):
        numbers = range(layer * width, (layer + 1) * width)
        for number in numbers:
            left, right = number - width, (layer - 1) * width + (number + 1) % width
            amount = f"{{{{ scale{number * 10 % macros + 9}('a.amount') }}}}" if macros else "a.amount"
            files[f"models/layer{layer}/{name(number)}.sql"] = (
                f"select a.id, ({amount} + b.amount) % 1000 as amount from {{{{ ref('{name(left)}') }}}} a "
                f"join {{{{ ref('{name(right)}') }}}} b using (id)"
                if layer
                else f"select id, id * {number} as amount from generate_series(1, 100) as series(id)"
            )
        files[f"models/layer{layer}/schema.yml"] = {
            "models": [
                {"name": name(number), "columns": [{"name": "id", "data_tests": ["unique", "not_null"]}]}
                for number in numbers
            ]
        }
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
