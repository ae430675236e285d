"""Trace files, out and in."""
