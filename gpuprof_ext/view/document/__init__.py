"""A report as data, and its renderers."""
