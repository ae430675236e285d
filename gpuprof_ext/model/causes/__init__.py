"""What caused an event: the scopes around its launch, its forward operation, or the record it waits for."""
