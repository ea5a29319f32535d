"""What `latentserve bench serve` and `make gpu-check` measure."""
