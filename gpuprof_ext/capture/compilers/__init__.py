"""Where compiled kernels came from, as the compilers in the traced process remember it."""
