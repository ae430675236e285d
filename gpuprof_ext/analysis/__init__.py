"""Pure functions of Events."""
