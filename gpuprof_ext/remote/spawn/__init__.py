"""Tracing the processes that traced code starts."""
