"""What joins a kernel to JAX's transformations."""
