"""Why a job is stuck."""
