"""Images in the engine: their place in a prompt, and running the vision tower between steps."""
