"""The engine's weights: loading them at the start, loading checkpoints and LoRA adapters later, and switching."""
