"""Our own routes: /generate, /score, weight updates, and the probes."""
