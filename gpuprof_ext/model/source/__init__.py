"""The user's source: which it is, what it is called, and what of it may be shown."""
