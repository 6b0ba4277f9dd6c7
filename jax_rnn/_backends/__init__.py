"""The implementations, and what joins them to JAX."""
