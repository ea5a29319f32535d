"""Model families. Each file reads one maker's configs into a `ModelSpec`, and `registry.py` lists them all."""
