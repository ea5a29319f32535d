"""What all routes share: request fields, prompts, the `Service` that holds the engine, and the `Reply`."""
