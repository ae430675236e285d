"""The report on a trace: its page, its tables, and where it is shown."""
