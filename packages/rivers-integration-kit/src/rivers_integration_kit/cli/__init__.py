"""The command `rivers-integrations`."""
