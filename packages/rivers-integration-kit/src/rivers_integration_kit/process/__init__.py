"""Runs a tool, and leaves nothing behind."""
