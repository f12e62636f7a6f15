"""A project that uses as much of dbt as it can, for the differential test."""

from dbt_projects import DUCKDB, TABLE, profiles, refers_to, settings

LOAVES = "id,kind,grams,baked\n1,rye,800,2024-03-01\n2,spelt,650,2024-03-02\n3,façon,500,2024-03-02\n"

MACROS = """
{% macro kilos(column) %}{{ scaled(column, 1000) }}{% endmacro %}
{% macro scaled(column, by) %}{{ return(adapter.dispatch('scaled', 'bakery')(column, by)) }}{% endmacro %}
{% macro default__scaled(column, by) %}'not this one'{% endmacro %}
{% macro duckdb__scaled(column, by) %}round({{ column }} / {{ by }}, {{ var('digits', 1) }}){% endmacro %}
{% macro whose() %}'root'{% endmacro %}
{% macro duckdb__greeting() %}'from the root, by dispatch'{% endmacro %}
{% macro today() %}date '2024-03-03'{% endmacro %}
{% macro hash(field) %}'overridden ' || {{ dbt.hash(field) }}{% endmacro %}
{% macro ref(name) %}{{ return(builtins.ref(name, **kwargs).include(database=false)) }}{% endmacro %}
{% macro generate_alias_name(custom_alias_name=none, node=none) -%}
    {{ custom_alias_name or node.name }}{{ '_v' ~ node.version if node.version else '' }}
{%- endmacro %}
{% macro note(text) %}insert into main.diary values ('{{ text }}'){% endmacro %}
{% macro tally(results) %}{{ note(results | map(attribute='status') | map('string') | sort | join(' ')) }}{% endmacro %}
{% test at_most(model, column_name, most) %}select * from {{ model }} where {{ column_name }} > {{ most }}{% endtest %}
{% materialization marked, default %}
    {% call statement('main') %}
        create or replace table {{ this }} as select *, 'marked' as mark from ({{ sql }})
    {% endcall %}
    {% do adapter.commit() %}
    {{ return({'relations': [this.incorporate(type='table')]}) }}
{% endmaterialization %}
"""

PACKAGE_MACROS = """
{% macro whose() %}'package'{% endmacro %}
{% macro greeting() %}{{ adapter.dispatch('greeting', 'flour')() }}{% endmacro %}
{% macro default__greeting() %}'from the package'{% endmacro %}
"""

LOOKUPS = """
select {{ whose() }} as bare, {{ flour.whose() }} as theirs, {{ bakery.whose() }} as ours, {{ flour.greeting() }} as hi,
    {{ context['whose']() }} as by_name, {{ hash('1') }} as hashed, {{ var('sign') }} as sign, {{ var('who') }} as who,
    '{{ env_var("OVEN", "cold") }} {{ target.name }} {{ target.schema }}' as setting,
    '{{ context.keys() | sort | join(" ") }}' as names, '{{ dbt.keys() | sort | join(" ") }}' as builtin_names,
    '{{ graph.nodes.keys() | sort | join(" ") if execute }}' as nodes, {{ nothing_at_all is defined }} as undefined
"""

PIVOT = """
{% set kinds = run_query('select kind from ' ~ ref('loaves') ~ ' order by id').columns[0].values() if execute else [] %}
select {% for kind in kinds %}sum(case when kind = '{{ kind }}' then grams end) as "{{ kind }}",{% endfor %}
{{ dbt.concat(["'a'", "'b'"]) }} as joined from {{ ref('loaves') }}
"""

LEDGER = """
{{ config(materialized='incremental', unique_key='id', post_hook="{{ note('after ' ~ this.name) }}") }}
select id, kilos, {{ var('round', 1) }} as round from {{ ref('weighed') }}
{% if is_incremental() %}where id >= (select max(id) from {{ this }}){% endif %}
"""

HISTORY = """
{% snapshot history %}
{{ config(target_schema='past', unique_key='id', strategy='timestamp', updated_at='changed') }}
select id, grams, baked::timestamp as changed from {{ ref('loaves') }}
{% endsnapshot %}
"""

PYTHON = """
def model(dbt, session):
    from dbt.compilation import Linker

    with open("patched.txt", "w") as file:
        file.write(str(Linker.find_cycles.__module__ != "dbt.compilation"))
    return dbt.ref("weighed").aggregate("count(*) as n")
"""


def checked(name, *tests, column="id", **more):
    return {"name": name, "columns": [{"name": column, "data_tests": list(tests)}], **more}


PROPERTIES = {
    "groups": [{"name": "counter", "owner": {"name": "The counter"}}],
    "sources": [{"name": "till", "schema": "main", "tables": [checked("diary", "not_null", column="line")]}],
    "exposures": [{"name": "board", "type": "dashboard", "owner": {"name": "x"}, "depends_on": ["ref('ledger')"]}],
    "models": [
        checked("weighed", "unique", "not_null", refers_to("loaves"), description="{{ doc('weighed') }}"),
        checked("ledger", {"at_most": {"most": "{{ var('most', 2) }}", "config": {"severity": "warn"}}}),
        checked("doubled", {"unique": {"config": {"store_failures": True}}}, config={"group": "counter"}),
        checked("price", {"accepted_values": {"values": [1, 2]}}, latest_version=2, versions=[{"v": 1}, {"v": 2}]),
    ],
    "unit_tests": [
        {
            "name": "dates_are_pinned",
            "model": "dated",
            "overrides": {"macros": {"today": "date '2000-01-01'", "dbt.concat": "'mocked'"}},
            "given": [{"input": "ref('loaves')", "rows": [{"id": 7}]}],
            "expect": {"rows": [{"id": 7, "day": "2000-01-01", "joined": "mocked"}]},
        }
    ],
}

FILES = {
    "dbt_project.yml": settings(
        vars={"sign": "'{{ target.name }}'", "who": "1"},
        dispatch=[{"macro_namespace": "flour", "search_order": ["bakery", "flour"]}],
        models={"bakery": {"shop": {"+materialized": "table", "+tags": ["shop"]}}},
        **{"on-run-start": ["create table if not exists main.diary (line text)"], "on-run-end": "{{ tally(results) }}"},
    ),
    "profiles.yml": profiles(prod={**DUCKDB, "schema": "live"}),
    "selectors.yml": {
        "selectors": [{"name": "front", "definition": {"method": "tag", "value": "shop", "parents": True}}]
    },
    "packages.yml": {"packages": [{"local": "flour"}]},
    "dbt_packages/flour/dbt_project.yml": {"name": "flour"},
    "dbt_packages/flour/macros/all.sql": PACKAGE_MACROS,
    "dbt_packages/flour/models/sacks.sql": "select {{ whose() }} as bare, {{ kilos('2500') }} as kilos",
    "macros/all.sql": MACROS,
    "seeds/loaves.csv": LOAVES,
    "snapshots/history.sql": HISTORY,
    "analyses/idea.sql": "select * from {{ ref('weighed') }}",
    "tests/none_is_empty.sql": "select * from {{ ref('weighed') }} join {{ ref('ledger') }} using (id) where id < 0",
    "models/properties.yml": PROPERTIES,
    "models/about.md": "{% docs weighed %}Each loaf, in kilos.{% enddocs %}",
    "models/passing.sql": "{{ config(materialized='ephemeral') }} select * from {{ ref('loaves') }}",
    "models/shop/weighed.sql": "select id, {{ kilos('grams') }} as kilos from {{ ref('passing') }}",
    "models/shop/lookups.sql": LOOKUPS,
    "models/shop/by_kind.sql": PIVOT,
    "models/shop/dated.sql": "select id, {{ today() }} as day,\n"
    "{{ dbt.concat(['1', '2']) }} as joined from {{ ref('loaves') }}",
    "models/back room/ledger.sql": LEDGER,
    "models/back room/counted.py": PYTHON,
    "models/price_v1.sql": "select 1 as id",
    "models/price_v2.sql": "select 2 as id from {{ ref('price', v=1) }}",
    "models/custom.sql": "{{ config(materialized='marked') }} select count(*) as n from {{ source('till', 'diary') }}",
    "models/doubled.sql": TABLE + "select 1 as id union all select 1",
    "models/after_doubled.sql": "select * from {{ ref('doubled') }}",
    "models/broken.sql": "select * from no_such_table",
    "models/refused.sql": "select 1 {{ exceptions.raise_compiler_error('not today') if execute }}",
    "models/off.sql": "{{ config(enabled=false) }} select 1",
}
