"""Processes, files and locks."""
