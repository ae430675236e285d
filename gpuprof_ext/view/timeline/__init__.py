"""The timeline's rows, and its pictures that need no script."""
