"""The dbt project of `rivers-integrations init --example`."""

_FILES = {
    "analytics/dbt_project.yml": "name: analytics\nprofile: analytics\n\nmodels:\n  +materialized: table\n",
    "analytics/profiles.yml": """\
analytics:
  target: dev
  outputs:
    dev:
      type: duckdb
      path: ../warehouse.duckdb
""",
    "analytics/models/tea_totals.sql": """\
select tea, count(*) as sales, sum(grams) as grams
from {{ ref('sales') }}
group by tea
""",
    "analytics/models/models.yml": """\
models:
  - name: sales
    description: One row for each sale.
    columns:
      - name: id
        data_tests: [unique, not_null]
  - name: tea_totals
    description: How much of each tea was sold.
""",
}
_SALES = "select id, lower(tea) as tea, grams, sold_on\nfrom {{ %s }}\n"
_FROM_A_LOADER = {
    "analytics/models/sales.sql": _SALES % "source('raw', 'sales')",
    "analytics/models/sources.yml": "sources:\n  - name: raw\n    tables:\n      - name: sales\n",
}
_FROM_A_SEED = {
    "analytics/models/sales.sql": _SALES % "ref('raw_sales')",
    "analytics/seeds/raw_sales.csv": "id,tea,grams,sold_on\n1,Sencha,100,2024-03-01\n2,Assam,250,2024-03-02\n",
}


def example(is_loaded: bool) -> dict[str, str]:
    return _FILES | (_FROM_A_LOADER if is_loaded else _FROM_A_SEED)
