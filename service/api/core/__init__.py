"""What all routes share: request fields, prompts, the registry of models, each one's `Service`, and the `Reply`."""
