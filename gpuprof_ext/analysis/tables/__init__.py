"""Sums over events: one function for each table."""
