"""Which variables keep GPU memory alive."""
