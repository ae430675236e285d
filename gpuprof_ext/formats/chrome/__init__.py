"""Chrome's trace format, as other profilers write it."""
