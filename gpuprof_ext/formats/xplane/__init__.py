"""XPlane, in which the profiler of JAX and TensorFlow stores what it records."""
