"""Ray and ipyparallel."""
