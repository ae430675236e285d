"""Tracing processes that are already running."""
