"""Where figures of memory come from."""
