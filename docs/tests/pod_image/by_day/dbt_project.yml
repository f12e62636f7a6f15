{ name: by_day, profile: warehouse, models: { +materialized: incremental } }
