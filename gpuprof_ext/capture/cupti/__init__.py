"""Loading, attaching and driving CUPTI."""
