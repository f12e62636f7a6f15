"""What onETL says about a transfer, as metadata and as reasons. Pure."""
