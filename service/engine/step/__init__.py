"""One step: its plan, its tensors, and running it."""
