"""Chrome traces that other profilers wrote."""
