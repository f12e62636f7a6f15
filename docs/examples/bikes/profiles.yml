bikes:
  target: local
  outputs:
    local:
      type: duckdb
      path: city.duckdb
