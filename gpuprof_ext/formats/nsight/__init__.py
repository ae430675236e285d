"""Nsight Systems: its SQLite exports, and its reports by way of those."""
