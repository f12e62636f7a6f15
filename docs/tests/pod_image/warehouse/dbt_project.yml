{ name: warehouse, profile: warehouse, models: { +materialized: table } }
