"""LoRA adapters. They are never merged into the weights, so each row of a batch can apply its own."""
