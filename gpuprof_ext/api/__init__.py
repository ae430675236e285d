"""What users hold: traces, recordings, measurements, comparisons and jobs, and the table of options."""
