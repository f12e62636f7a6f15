"""What `rivers-integrations init` and `doctor --definitions` do for Sling."""
