"""Other processes: children, running jobs and clusters."""
