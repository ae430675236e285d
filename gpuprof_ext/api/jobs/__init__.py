"""From the files of a job to what is known of its ranks."""
