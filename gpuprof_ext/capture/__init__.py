"""Everything that touches CUPTI."""
