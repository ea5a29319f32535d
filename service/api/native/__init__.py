"""Our own routes: /generate and the probes."""
