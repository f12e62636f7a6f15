"""What `rivers-integrations init` does for dbt."""
