"""From what dbt says to a verdict on each output. Pure."""
