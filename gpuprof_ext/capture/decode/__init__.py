"""From the collector's bytes to Events."""
