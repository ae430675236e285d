"""Following memory over time."""
