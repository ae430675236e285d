"""The interactive viewer, in a notebook or a saved page."""
