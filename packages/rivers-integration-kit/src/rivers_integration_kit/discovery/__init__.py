"""Finds the installed plugins, and checks the tools that they need."""
