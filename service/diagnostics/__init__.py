"""What the routes under /diagnostics, `latentserve check` and `latentserve bench kernels` do."""
