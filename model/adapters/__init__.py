"""LoRA adapters. They stay apart from the weights, and each row of a batch applies its own."""
