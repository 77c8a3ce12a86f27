"""Pure JAX functions over padded arrays: what XLA compiles."""
