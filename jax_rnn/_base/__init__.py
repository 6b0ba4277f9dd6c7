"""What every other part builds on: types, JAX's versions, sharding and tracing."""
