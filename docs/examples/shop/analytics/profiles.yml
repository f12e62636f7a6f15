tea_shop:
  target: local
  outputs:
    local:
      type: duckdb
      path: ../.demo/warehouse.duckdb
      schema: analytics
