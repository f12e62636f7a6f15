"""A model's code version changes with whatever shapes its table, and with nothing else."""

import json

from dbt_projects import outputs, project_of, settings, step, write

ONE = "select 1 as id"


def project_file(*, rate=1, scoped=1, unused=1, hook="select 1", shelf="table"):
    models = {"bakery": {"shelf": {"+materialized": shelf}, "hooked": {"+post-hook": hook}}}
    variables = {"rate": rate, "unused": unused, "bakery": {"scoped": scoped}}
    return settings(vars=variables, models=models)


def properties(*, materialized="table", description="", column="int"):
    contract = {"materialized": "table", "contract": {"enforced": True}}
    return {
        "models": [
            {"name": "configured", "config": {"materialized": materialized}},
            {"name": "labelled", "description": description, "config": {"tags": ["a" + description]}},
            {"name": "contracted", "config": contract, "columns": [{"name": "id", "data_type": column}]},
        ]
    }


def macro(name, body):
    return f"{{% macro {name}() %}}{body}{{% endmacro %}}"


def large_seed(last):
    return "id\n" + "1234567\n" * 150_000 + last


FILES = {
    "dbt_project.yml": project_file(),
    "models/properties.yml": properties(),
    "macros/outer.sql": macro("outer", "{{ inner() }}"),
    "macros/inner.sql": macro("inner", "1"),
    "macros/scoped.sql": macro("scoped", "{{ var('scoped') }}"),
    "macros/unused.sql": macro("unused", "1"),
    "seeds/large.csv": large_seed("1\n"),
    "seeds/small.csv": "id\n1\n",
    "models/calls_macro.sql": "select {{ outer() }} as id",
    "models/reads_var.sql": 'select {{ var( "rate" ) }} as id',
    "models/macro_reads_var.sql": "select {{ scoped() }} as id",
    "models/deep.sql": "{{ config(materialized='ephemeral') }} " + ONE,
    "models/near.sql": "{{ config(materialized='ephemeral') }} from {{ ref('deep') }}",
    "models/inlines.sql": "from {{ ref('near') }}",
    "models/configured.sql": ONE,
    "models/contracted.sql": ONE,
    "models/labelled.sql": ONE,
    "models/shelf/in_folder.sql": ONE,
    "models/shelf/overrides.sql": "{{ config(materialized='view') }} " + ONE,
    "models/hooked.sql": "{{ config(post_hook='select 0') }} " + ONE,
    "models/plain.sql": "{{ config(materialized='incremental', post_hook=['select 2'], unique_key='id') }} "
    "select {{ dbt.current_timestamp() }} as id from {{ ref('calls_macro') }} {% if is_incremental() %}{% endif %}",
}
EDITS = [
    (
        {"macros/inner.sql": macro("inner", "2"), "models/deep.sql": FILES["models/deep.sql"] + " limit 1"},
        {"calls_macro", "inlines"},
    ),
    ({"models/properties.yml": properties(materialized="view", description="new")}, {"configured"}),
    (
        {
            "models/properties.yml": properties(materialized="view", column="bigint"),
            "seeds/large.csv": large_seed("2\n"),
        },
        {"contracted", "large"},
    ),
    ({"dbt_project.yml": project_file(rate=2, unused=2), "macros/unused.sql": macro("unused", "2")}, {"reads_var"}),
    (
        {"dbt_project.yml": project_file(rate=2, scoped=2, hook="select 3", shelf="incremental")},
        {"macro_reads_var", "hooked", "in_folder"},
    ),
]


def test_an_edit_changes_the_version_of_exactly_the_models_that_it_shapes(tmp_path):
    project = project_of(tmp_path, FILES)

    def versions():
        return {name: output.code_version for name, output in outputs(step(project)).items()}

    nodes = json.loads(project.manifest_path.read_bytes())["nodes"].values()
    checksums = {node["name"]: node["checksum"]["checksum"] for node in nodes}
    assert {name for name, version in versions().items() if version == checksums[name]} == {
        "plain",
        "labelled",
        "overrides",
        "small",
    }
    for files, expected in EDITS:
        before = versions()
        write(tmp_path, files)
        project.prepare()
        assert {name for name, version in versions().items() if version != before[name]} == expected
