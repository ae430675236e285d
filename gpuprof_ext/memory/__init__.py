"""GPU memory: backends, the sampler, and who holds what."""
