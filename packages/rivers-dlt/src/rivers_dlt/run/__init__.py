"""Runs the pipeline: extraction, packages, locks and the destination."""
