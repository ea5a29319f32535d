"""From the name of a model to its weights: downloads, GGUF folders, the default model's conversion, checkpoints."""
