"""Open-set semi-supervised learning in JAX."""
