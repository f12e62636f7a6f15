"""From a step's outputs and partition to dbt's arguments. Pure."""
