source: SHOP
target: WAREHOUSE

defaults:
  mode: full-refresh
  object: raw.{stream_table}

streams:
  main.teas:
    description: What the shop sells.
  main.buyers:
    description: Who buys it.
  main.sales:
    description: One row for each bag sold.
