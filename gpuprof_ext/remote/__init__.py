"""Tracing other processes: children, processes that listen, Ray workers and ipyparallel engines."""
