"""From the project's files and manifest to outputs, deps and code versions, when the definitions load."""
