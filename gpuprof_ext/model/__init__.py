"""The event model that every source fills and every output reads. It depends on numpy alone."""
