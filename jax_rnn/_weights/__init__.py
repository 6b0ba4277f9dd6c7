"""A stack's parameters: as trees, as one vector, and packed for inference."""
