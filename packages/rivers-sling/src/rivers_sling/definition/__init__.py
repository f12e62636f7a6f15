"""From a replication to outputs and code versions. It reads files, when the definitions load."""
